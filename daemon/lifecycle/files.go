package lifecycle

import (
	"context"
	"errors"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/llmd/llmd/daemon/access"
	"github.com/llmd/llmd/daemon/config"
	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/hub"
	"github.com/llmd/llmd/daemon/modelfiles"
	"github.com/llmd/llmd/daemon/tokenizer"
	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/quant"
	"github.com/llmd/llmd/schema"
)

// checkpoint is a model's files, with the config and the headers read.
type checkpoint struct {
	// held is nil once a Model has taken it over.
	held     *modelfiles.Held
	view     modelfiles.View
	model    *model.Model
	snapshot hub.Snapshot // zero for a local path
	source   string
}

// explain makes an error name the model's folder or repository, where it was read from a temporary folder.
func (c *checkpoint) explain(err error) error {
	if err = c.view.Explain(classify(err, fault.InvalidModel)); !c.snapshot.Temporary {
		return err
	}
	ref, _ := hub.ParseRef(c.source) // the snapshot came from it
	return fault.Reword(err, c.snapshot.Dir, ref.Repo)
}

// checkTokenizer refuses from a GGUF file's header what a load finds only as it reads the weights.
func (c *checkpoint) checkTokenizer() error {
	if c.model.GGUF == "" {
		return nil
	}
	embedded, err := quant.ReadGGUF(c.model.GGUF)
	if err == nil {
		_, err = tokenizer.FromGGUF(c.model.GGUF, embedded)
	}
	if err == nil || c.model.Random && errors.Is(err, tokenizer.ErrNoFiles) {
		return nil
	}
	return c.explain(err)
}

// close also serves a checkpoint that is only partly open.
func (c *checkpoint) close() {
	if c.model != nil {
		_ = c.model.Close() // it was only read
	}
	if c.held != nil {
		c.held.Close()
	}
	c.view.Close()
	_ = c.snapshot.Close() // a temporary folder holds little
}

type download func(*hub.Client, context.Context, hub.Ref, hub.Options) (hub.Snapshot, error)

// weights opens a model, and downloads its weights only if it would load.
func (m *Manager) weights(ctx context.Context, j *job) (*checkpoint, error) {
	files, err := m.open(ctx, j, (*hub.Client).Headers)
	if err != nil || !files.snapshot.Temporary || j.options.LoadFormat == config.Dummy {
		return files, err
	}
	defer files.close()
	if err := files.checkTokenizer(); err != nil {
		return nil, err
	}
	if !m.spansHosts(j) {
		if _, err := m.place(j, files); err != nil {
			return nil, err
		}
	}
	return m.open(ctx, j, (*hub.Client).Fetch)
}

func (m *Manager) open(ctx context.Context, j *job, get download) (_ *checkpoint, err error) {
	files, path := &checkpoint{source: j.entry.Source}, j.entry.Source
	if !filepath.IsAbs(path) {
		if files.snapshot, err = m.snapshot(ctx, j, get); err != nil {
			return nil, err
		}
		path = files.snapshot.Path()
	}
	if files.held, err = modelfiles.Hold(path, m.readableBy((*access.User)(j.entry.Reader))); err == nil {
		files.view, err = files.held.View()
	}
	if err == nil {
		options := model.Options{RandomWeights: j.options.LoadFormat == config.Dummy, HeadersOnly: files.snapshot.Temporary}
		if files.model, err = model.Open(files.view.Path, options); err != nil {
			err = files.explain(err)
		}
	}
	if err != nil {
		files.close()
		return nil, err
	}
	return files, nil
}

// readableBy returns nil for no reader. A user's own imports and the hub cache count as readable.
func (m *Manager) readableBy(reader *access.User) func(path string) bool {
	if reader == nil {
		return nil
	}
	cache, _ := filepath.EvalSymlinks(m.config.Store.HubCache) // it need not exist
	return func(path string) bool {
		if importer, imported := m.config.Store.Owner(path); imported {
			return importer == reader.UID
		}
		return cache != "" && strings.HasPrefix(path, cache+"/models--") || reader.CanRead(path)
	}
}

// snapshot finds a hub model. One that has been loaded before comes back at the same
// commit, and from the cache if it can, so it needs neither the network nor a token.
func (m *Manager) snapshot(ctx context.Context, j *job, get download) (hub.Snapshot, error) {
	name := j.entry.Source
	if j.entry.Commit != "" {
		repo, _, _ := strings.Cut(name, "@")
		name = repo + "@" + j.entry.Commit
		if cached, err := m.fromHub(ctx, get, name, HubAccess{Offline: true}, false, j.progress); err == nil {
			return cached, nil
		}
	}
	return m.fromHub(ctx, get, name, j.hub, false, j.progress)
}

// unchanged reports whether a model's source still has the files that it was loaded from.
// A hub name moves on only when a pull has moved it.
func (m *Manager) unchanged(ctx context.Context, j *job, loaded *Model) bool {
	if filepath.IsAbs(loaded.Source) {
		return loaded.files.Current()
	}
	cached, err := m.fromHub(ctx, (*hub.Client).Headers, loaded.Source, HubAccess{Offline: true}, false, j.progress)
	return err != nil || cached.Commit == loaded.commit
}

// Pulled is a model in the hub cache.
type Pulled struct{ Dir, Commit, Note string }

// Pull downloads a model, and checks and repairs the files that were cached.
func (m *Manager) Pull(ctx context.Context, name string, say HubAccess, progress func(Progress)) (Pulled, error) {
	snapshot, err := m.fromHub(ctx, (*hub.Client).Fetch, schema.TrimHubHost(name), say, true, progress)
	return Pulled{Dir: snapshot.Path(), Commit: snapshot.Commit, Note: strings.Join(snapshot.Notes, "; ")}, err
}

func (m *Manager) fromHub(ctx context.Context, get download, name string, say HubAccess, verify bool, progress func(Progress)) (hub.Snapshot, error) {
	ref, err := hub.ParseRef(name)
	if err != nil {
		return hub.Snapshot{}, fault.InvalidArgument.In("model", "%w", err)
	}
	client := *m.config.Hub
	client.Offline = client.Offline || say.Offline
	snapshot, err := get(&client, ctx, ref, hub.Options{Token: say.Token, Verify: verify, Progress: func(p hub.Progress) {
		progress(Progress{Stage: schema.StageDownloading, Done: p.Done, Total: p.Total, InBytes: true})
	}})
	if err != nil {
		return snapshot, classify(err, fault.Unavailable)
	}
	for _, note := range snapshot.Notes {
		m.config.Log.Info().Str("source", name).Str("note", note).Msg("a note from the hub client")
	}
	return snapshot, nil
}

var kinds = []struct {
	cause error
	kind  fault.Kind
}{
	{context.Canceled, fault.Cancelled},
	{fs.ErrPermission, fault.PermissionDenied},
	{quant.ErrUnsupported, fault.Unsupported},
	{hub.ErrUnsupported, fault.Unsupported},
	{hub.ErrNotFound, fault.NotFound},
	{hub.ErrNoRevision, fault.NotFound},
	{hub.ErrOffline, fault.NotFound},
	{hub.ErrGated, fault.PermissionDenied},
	{hub.ErrBadToken, fault.PermissionDenied},
}

// classify gives a kind to an error from the hub, the checkpoint or the plan.
func classify(err error, otherwise fault.Kind) error {
	if _, ok := errors.AsType[*plan.DoesNotFitError](err); ok {
		return fault.DoesNotFit.Errorf("%w", err)
	}
	if _, ok := errors.AsType[*plan.OptionError](err); ok {
		return fault.InvalidArgument.In("options", "%w", err)
	}
	for _, k := range kinds {
		if errors.Is(err, k.cause) {
			return k.kind.Errorf("%w", err)
		}
	}
	return otherwise.Errorf("%w", err)
}
