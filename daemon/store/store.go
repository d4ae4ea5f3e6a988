// Package store manages the models on the daemon's disk: the hub cache's
// repositories, and the copies of folders that clients have imported.
package store

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/schema"
)

// Store names the two folders, by absolute paths. Neither need exist.
type Store struct{ HubCache, Imports string }

// Model is a hub repository with all its revisions, or an import.
type Model struct {
	Name string
	// Path is the folder that Remove deletes, and Source what a load would name.
	Path, Source string
	// Origin is where an import came from.
	Origin   string
	Bytes    int64
	Modified time.Time
}

// List returns the models by name.
func (s Store) List() ([]Model, error) {
	var models []Model
	for _, place := range []struct {
		root     string
		describe func(dir string) (Model, bool)
	}{{s.HubCache, describeRepository}, {s.Imports, describeImport}} {
		entries, err := os.ReadDir(place.root)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, fault.Unavailable.Errorf("cannot list the models on disk: %w", err)
		}
		for _, entry := range entries {
			dir := filepath.Join(place.root, entry.Name())
			if model, ok := place.describe(dir); ok && entry.IsDir() {
				model.Path = dir
				model.measure()
				models = append(models, model)
			}
		}
	}
	slices.SortFunc(models, func(a, b Model) int {
		return cmp.Or(strings.Compare(strings.ToLower(a.Name), strings.ToLower(b.Name)), strings.Compare(a.Path, b.Path))
	})
	return models, nil
}

func describeRepository(dir string) (Model, bool) {
	name, ok := strings.CutPrefix(filepath.Base(dir), "models--")
	name = strings.Replace(name, "--", "/", 1)
	model := Model{Name: name, Source: name}
	// A repository that was fetched only by commit or by tag must be loaded that way.
	if _, err := os.Stat(filepath.Join(dir, "refs", "main")); err != nil {
		if commits, _ := os.ReadDir(filepath.Join(dir, "snapshots")); len(commits) == 1 {
			model.Source += "@" + commits[0].Name()
		}
	}
	return model, ok
}

// measure leaves out what it cannot read, or what goes while it looks.
func (m *Model) measure() {
	_ = filepath.WalkDir(m.Path, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return nil
		}
		if info, err := entry.Info(); err == nil {
			m.Bytes += info.Size()
			if info.ModTime().After(m.Modified) {
				m.Modified = info.ModTime()
			}
		}
		return nil
	})
}

// Remove deletes the model with that name, path, source or origin, and returns it
// as it was. usedBy names the daemon's models that need a folder.
func (s Store) Remove(name string, usedBy func(dir string) []string) (Model, error) {
	model, err := s.find(name)
	if err != nil {
		return Model{}, err
	}
	if users := usedBy(model.Path); len(users) > 0 {
		return Model{}, fault.InUse.Errorf("%s is in use; first unload %s", model.Name, strings.Join(users, " and "))
	}
	if model.Origin == "" && s.downloading(model.Path) {
		return Model{}, fault.InUse.Errorf("%s is being downloaded; stop that, or wait for it", model.Name)
	}
	if err := os.RemoveAll(model.Path); err != nil {
		return Model{}, fault.Unavailable.Errorf("cannot delete all of %s: %w", model.Name, err)
	}
	return model, nil
}

func (s Store) find(name string) (Model, error) {
	models, err := s.List()
	if err != nil {
		return Model{}, err
	}
	clean := filepath.Clean(schema.TrimHubHost(name))
	models = slices.DeleteFunc(models, func(m Model) bool { return !slices.Contains([]string{m.Name, m.Path, m.Source, m.Origin}, clean) })
	switch len(models) {
	case 0:
		return Model{}, fault.NotFound.In("name", "no model on disk is called %.200q; llmctl list shows them", name)
	case 1:
		return models[0], nil
	}
	var choices []string
	for _, m := range models {
		choices = append(choices, m.Path+" (from "+cmp.Or(m.Origin, "the hub")+")")
	}
	return Model{}, fault.InvalidArgument.In("name", "%d models on disk are called %q; name one by its path: %s", len(models), name, strings.Join(choices, ", "))
}

// downloading reports whether any program holds one of a repository's locks.
func (s Store) downloading(repository string) bool {
	dir := filepath.Join(s.HubCache, ".locks", filepath.Base(repository))
	locks, _ := os.ReadDir(dir) // there may never have been one
	return slices.ContainsFunc(locks, func(entry fs.DirEntry) bool {
		lock, err := os.Open(filepath.Join(dir, entry.Name()))
		if err != nil {
			return false
		}
		defer lock.Close()
		return errors.Is(unix.Flock(int(lock.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
	})
}
