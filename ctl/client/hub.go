package client

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"capnproto.org/go/capnp/v3"

	"github.com/llmd/llmd/schema"
)

// HubAccess says how the daemon may use the Hugging Face hub for one call.
type HubAccess struct {
	// Token opens gated and private repositories. The default is the daemon's own.
	Token string
	// Offline allows only what the cache holds.
	Offline bool
}

// HubAccessFromEnv finds this user's settings where Hugging Face's tools keep
// them. The token is $HF_TOKEN, else $HUGGING_FACE_HUB_TOKEN, else the file that
// "hf auth login" writes. $HF_HUB_OFFLINE or $TRANSFORMERS_OFFLINE sets Offline.
func HubAccessFromEnv() (HubAccess, error) {
	access := HubAccess{
		Token:   strings.TrimSpace(cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN"))),
		Offline: envIsTrue("HF_HUB_OFFLINE") || envIsTrue("TRANSFORMERS_OFFLINE"),
	}
	if access.Token != "" || access.Offline {
		return access, nil
	}
	saved, err := os.ReadFile(tokenPath())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return access, failure(ErrPermissionDenied, "cannot read the hub token: %v; mend that file, or set HF_TOKEN", err)
	}
	access.Token = strings.Trim(string(saved), "\ufeff \t\r\n")
	return access, nil
}

func envIsTrue(name string) bool {
	return slices.Contains([]string{"1", "on", "yes", "true"}, strings.ToLower(os.Getenv(name)))
}

func tokenPath() string {
	cache := cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache")
	home := cmp.Or(os.Getenv("HF_HOME"), filepath.Join(cache, "huggingface"))
	path := cmp.Or(os.Getenv("HF_TOKEN_PATH"), filepath.Join(home, "token"))
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		return filepath.Join(os.Getenv("HOME"), rest)
	}
	return path
}

func (h HubAccess) encode(s schema.HubAccess) {
	check(s.SetToken(h.Token))
	s.SetOffline(h.Offline)
}

// PullRequest asks for a model to be downloaded.
type PullRequest struct {
	// Model is "org/name" or "org/name@revision".
	Model string
	Hub   HubAccess
	// Progress, if set, is called on the goroutine that called Pull.
	Progress func(Progress)
}

// Pulled is a model in the daemon's hub cache.
type Pulled struct {
	// Path is the model's folder.
	Path   string `json:"path"`
	Commit string `json:"commit"`
	// Note is empty, or says such things as why the cached copy stands in for the hub's.
	Note string `json:"note,omitempty"`
}

// Pull downloads a model without loading it.
func (c *Client) Pull(ctx context.Context, req PullRequest) (*Pulled, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	sink := newProgressSink(ctx, req.Progress)
	answer, release := c.daemon.Pull(ctx, params(func(p schema.Daemon_pull_Params) {
		s := must(p.NewRequest())
		check(s.SetModel(req.Model))
		req.Hub.encode(must(s.NewHub()))
		sink.attach(p.SetProgress)
	}))
	sink.follow(answer.Future)
	return await(ctx, answer.Future, release, func(s capnp.Struct) *Pulled {
		pulled := unwrap(must(schema.Daemon_pull_Results(s).Result()))
		return &Pulled{Path: must(pulled.Path()), Commit: must(pulled.Commit()), Note: must(pulled.Note())}
	})
}
