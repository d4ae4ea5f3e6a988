// Package hub fetches models from the Hugging Face hub into the cache that Python tools use.
package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// The kinds of failure, for errors.Is. An error's own text names the cause and the next step.
var (
	ErrBadName     = errors.New("not a hub name")
	ErrNotFound    = errors.New("not found on the hub")
	ErrNoRevision  = errors.New("no such revision")
	ErrGated       = errors.New("access is restricted")
	ErrBadToken    = errors.New("the hub token is not valid")
	ErrUnreachable = errors.New("cannot reach the hub")
	ErrOffline     = errors.New("not in the cache, and offline mode is on")
	ErrUnsupported = errors.New("not a model that llmd can load")
	ErrCorrupt     = errors.New("the hub sent bad data")
	ErrNoSpace     = errors.New("not enough disk space")
)

// Client names a hub and a cache. It is safe for concurrent use, also beside other processes.
type Client struct {
	Endpoint string // the hub's base URL
	CacheDir string
	Offline  bool // use the cache alone

	// Token, else the content of TokenFile, serves calls that bring no token of their own.
	// The file is read at each call, so a login needs no restart.
	Token     string
	TokenFile string

	timing timing
}

// timing holds the waits that tests shorten. Zero means the default.
type timing struct {
	stall   time.Duration // silence that ends an attempt
	backoff time.Duration // the first pause between attempts
	probe   time.Duration // patience with the hub when the cache could answer
}

// FromEnv returns the client that huggingface_hub's environment variables describe.
func FromEnv() *Client {
	env := os.Getenv
	userHome, _ := os.UserHomeDir()
	folder := func(names ...string) string {
		for _, name := range names {
			if rest, ok := strings.CutPrefix(env(name), "~/"); ok {
				return filepath.Join(userHome, rest)
			} else if rest != "" {
				return rest
			}
		}
		return ""
	}
	on := func(name string) bool {
		return slices.Contains([]string{"1", "on", "yes", "true"}, strings.ToLower(env(name)))
	}
	userCache := cmp.Or(folder("XDG_CACHE_HOME"), filepath.Join(userHome, ".cache"))
	home := cmp.Or(folder("HF_HOME"), filepath.Join(userCache, "huggingface"))
	return &Client{
		Endpoint:  cmp.Or(env("HF_ENDPOINT"), "https://huggingface.co"),
		CacheDir:  cmp.Or(folder("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), filepath.Join(home, "hub")),
		Offline:   on("HF_HUB_OFFLINE") || on("TRANSFORMERS_OFFLINE"),
		Token:     cmp.Or(env("HF_TOKEN"), env("HUGGING_FACE_HUB_TOKEN")),
		TokenFile: cmp.Or(folder("HF_TOKEN_PATH"), filepath.Join(home, "token")),
	}
}

// Options adjust one call.
type Options struct {
	// Token replaces the client's. It goes to the hub's own host only, and into no message.
	Token string
	// Verify hashes files that are already cached too, and replaces those that are damaged.
	Verify bool
	// Progress, if set, is called about ten times a second while files arrive, one call at a
	// time and never after the call returns. A cached model reports nothing.
	Progress func(Progress)
}

// Snapshot is a folder that holds one commit of a model.
type Snapshot struct {
	Dir        string
	File       string // the first GGUF file within Dir, if the name had a tag
	Commit     string
	Size       int64    // bytes of the model's files
	Downloaded int64    // bytes that this call transferred
	Notes      []string // what the user should know, such as a fall back to the cache
	Temporary  bool     // Headers made the folder, and its weights are hollow
}

// Path is what to load.
func (s Snapshot) Path() string { return filepath.Join(s.Dir, s.File) }

// Close removes the temporary folder of Headers. It never touches the cache.
func (s Snapshot) Close() error {
	if !s.Temporary {
		return nil
	}
	return os.RemoveAll(s.Dir)
}

// Fetch makes sure that the cache holds the model's configuration, tokenizer, templates and
// weights, all of one commit. After a failure or a cancellation, the next call resumes.
func (c *Client) Fetch(ctx context.Context, ref Ref, opts Options) (Snapshot, error) {
	return c.get(ctx, ref, opts, (*job).fetch)
}

// Headers is Fetch without the weights, for planning. Unless the model is cached, the folder is
// temporary, and each file of weights in it has its true size and header, and then a hole.
// Close the snapshot after use.
func (c *Client) Headers(ctx context.Context, ref Ref, opts Options) (Snapshot, error) {
	return c.get(ctx, ref, opts, (*job).headers)
}

// get decides between the cache and the hub.
func (c *Client) get(ctx context.Context, ref Ref, opts Options, online func(*job, context.Context) (Snapshot, error)) (Snapshot, error) {
	if err := ref.check(); err != nil {
		return Snapshot{}, err
	}
	cache, err := openCache(c.CacheDir, ref.Repo)
	if err != nil {
		return Snapshot{}, err
	}
	cache.tag = ref.Tag
	commit := cache.commitOf(ref.revision())
	cached, lack := cache.latestModel(ref.revision(), commit)
	if c.Offline {
		if lack != nil {
			return Snapshot{}, fmt.Errorf("%s: %w (%w); unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it", ref, ErrOffline, lack)
		} else if cached.Commit != commit {
			cached.Notes = append(cached.Notes, fmt.Sprintf("using the cached commit %.7s of %s, as the cache lacks its files of %.7s", cached.Commit, ref, commit))
		}
		return cached, nil
	}

	var snap Snapshot
	j := &job{cache: cache, revision: ref.revision(), cached: cached.Commit, verify: opts.Verify, meter: meter{report: opts.Progress}}
	if j.remote, err = c.dial(ref.Repo, opts.Token); err == nil {
		err = j.pin(ctx)
	}
	if err == nil {
		snap, err = online(j, ctx)
	}
	switch {
	case err == nil:
		return snap, nil
	case ctx.Err() != nil:
		return Snapshot{}, ctx.Err()
	case lack == nil && !errors.Is(err, errDamaged) && isAny(err, ErrUnreachable, ErrNotFound, ErrGated, ErrBadToken):
		cached.Notes = append(cached.Notes, fmt.Sprintf("using the cached commit %.7s of %s: %v", cached.Commit, ref, err))
		return cached, nil
	}
	return Snapshot{}, fmt.Errorf("%s: %w", ref, err)
}

func isAny(err error, kinds ...error) bool {
	return slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
}
