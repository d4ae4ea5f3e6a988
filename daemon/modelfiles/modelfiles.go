// Package modelfiles holds a model's files as they were at its load. A replacement
// worker then finds them although the folder has been changed or deleted, and a client
// cannot swap in another file between the check of its rights and the reading.
package modelfiles

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/quant/gguf"
)

const (
	maxFiles = 4096
	// maxSettingsBytes bounds a file that is kept in memory. The largest real indexes have 10 MB.
	maxSettingsBytes = 16 << 20
	indexName        = "model.safetensors.index.json"
	templatesDir     = "additional_chat_templates"
)

var (
	// settings are what people edit in place, so their text is kept. Of the others a descriptor is.
	settings = regexp.MustCompile(`^(config|params|generation_config|(hf_)?quant(ize|ization)?_config|.*\.index)\.json$`)
	others   = regexp.MustCompile(`^(tokenizer.*|(tekken|added_tokens|special_tokens_map|chat_template)\.json|.*\.(safetensors|jinja))$`)
	// refused are the formats whose names explain a refusal.
	refused = regexp.MustCompile(`\.(bin|pt|pth|ckpt)$`)
)

// Held is a model's files.
type Held struct {
	source, dir string
	guarded     bool
	files       map[string]*file
	// nested are the shards that the index places in other folders.
	nested []string
}

type file struct {
	// handle can only be opened again, through /proc.
	handle *os.File
	info   fs.FileInfo
	text   []byte
}

func procPath(f *os.File) string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), f.Fd()) }

// Hold takes the files of a folder, or those around a file. If readable is set, it
// must agree to the real path of the folder and of each file, and nothing else is ever read.
func Hold(source string, readable func(path string) bool) (_ *Held, err error) {
	h := &Held{source: source, dir: source, guarded: readable != nil, files: map[string]*file{}}
	if info, err := os.Stat(source); err == nil && !info.IsDir() {
		h.dir = filepath.Dir(source)
	}
	folder, err := open(h.dir, readable)
	if h.guarded && err != nil { // whether it exists is not the client's to learn
		return nil, fault.PermissionDenied.In("model", "%s is not there, or is closed to you or to the daemon; give a model's folder that both can read", source)
	} else if err != nil {
		return nil, explain(source, err)
	}
	defer folder.handle.Close()
	names, err := h.list(procPath(folder.handle))
	if err != nil {
		return nil, explain(source, err)
	}
	for i := 0; i < len(names); i++ {
		if err := h.add(procPath(folder.handle), names[i], readable); err != nil {
			h.Close()
			return nil, explain(filepath.Join(h.dir, names[i]), err)
		}
		if index := h.files[names[i]]; names[i] == indexName && index != nil {
			h.nested = nestedShards(index.text)
			names = append(names, h.nested...)
		}
	}
	return h, nil
}

// nestedShards leaves what is wrong with an index for the load to explain.
func nestedShards(text []byte) (names []string) {
	var index struct {
		Files map[string]string `json:"weight_map"`
	}
	_ = json.Unmarshal(text, &index)
	for _, name := range slices.Compact(slices.Sorted(maps.Values(index.Files))) {
		if strings.Contains(name, "/") && fs.ValidPath(name) && strings.HasSuffix(name, ".safetensors") && len(names) < maxFiles {
			names = append(names, name)
		}
	}
	return names
}

func explain(path string, err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR):
		return fault.NotFound.In("model", "%s does not exist, or the daemon cannot see it; give a model's folder, or a hub name", path)
	case errors.Is(err, fs.ErrPermission):
		return fault.PermissionDenied.In("model", "%s is closed to you or to the daemon; let both read it", path)
	}
	return fault.InvalidModel.In("model", "cannot read %s: %w", path, err)
}

func open(path string, readable func(string) bool) (_ *file, err error) {
	f := &file{}
	if f.handle, err = os.OpenFile(path, unix.O_PATH, 0); err != nil {
		return nil, err
	}
	if f.info, err = f.handle.Stat(); err == nil && readable != nil {
		resolved, _ := os.Readlink(procPath(f.handle))
		if named, _ := os.Lstat(resolved); !os.SameFile(named, f.info) || !readable(resolved) {
			err = fs.ErrPermission
		}
	}
	if err != nil {
		return nil, errors.Join(err, f.handle.Close())
	}
	return f, nil
}

func (h *Held) isSource(name string) bool { return filepath.Join(h.dir, name) == h.source }

// isGGUF leaves out the other models in the folder of a file that was named.
func (h *Held) isGGUF(name string) bool {
	return gguf.HasExtension(name) && (h.dir == h.source || gguf.Stem(name) == gguf.Stem(filepath.Base(h.source)))
}

// list names the files that a model may use. A GGUF file often lies among strangers, and uses none of them.
func (h *Held) list(dir string) (names []string, err error) {
	alone := h.dir != h.source && gguf.HasExtension(h.source)
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		name := entry.Name()
		ofCheckpoint := settings.MatchString(name) || others.MatchString(name) || h.guarded && refused.MatchString(name)
		if h.isSource(name) || h.isGGUF(name) || ofCheckpoint && !alone {
			names = append(names, name)
		}
	}
	if !alone {
		templates, _ := os.ReadDir(filepath.Join(dir, templatesDir)) // few models have it
		for _, entry := range templates {
			names = append(names, filepath.Join(templatesDir, entry.Name()))
		}
	}
	if len(names) > maxFiles {
		return nil, fmt.Errorf("its folder has more than %d files of models; give it a folder of its own", maxFiles)
	}
	return append(names, h.nested...), err
}

func (h *Held) add(dir, name string, readable func(string) bool) error {
	f, err := open(filepath.Join(dir, name), readable)
	if errors.Is(err, fs.ErrNotExist) { // a dangling link; if it is needed, the load says so
		return nil
	} else if err != nil {
		return err
	}
	h.files[name] = f
	if !f.info.Mode().IsRegular() {
		return nil
	}
	if isSettings := settings.MatchString(name) || h.isSource(name) && strings.HasSuffix(name, ".json"); isSettings && f.info.Size() <= maxSettingsBytes {
		f.text, err = os.ReadFile(procPath(f.handle))
	}
	return err
}

func (f *file) is(info fs.FileInfo) bool {
	return os.SameFile(f.info, info) && f.info.Size() == info.Size() && f.info.ModTime().Equal(info.ModTime())
}

// Current reports whether the folder still has these files and no others.
func (h *Held) Current() bool {
	names, err := h.list(h.dir)
	found := 0
	for _, name := range names {
		info, missing := os.Stat(filepath.Join(h.dir, name))
		if f := h.files[name]; missing == nil && (f == nil || !f.is(info)) {
			return false
		} else if missing == nil {
			found++
		}
	}
	return err == nil && found == len(h.files)
}

// CheckWeights fails if weights have been written over in place.
func (h *Held) CheckWeights() error {
	for name, f := range h.files {
		isWeights := strings.HasSuffix(name, ".safetensors") || h.isGGUF(name) || h.isSource(name) && f.text == nil
		if info, _ := f.handle.Stat(); isWeights && !f.is(info) {
			return fault.InvalidModel.Errorf("%s has been written to since the model was loaded; load the model again", filepath.Join(h.dir, name))
		}
	}
	return nil
}

// View is a path at which the daemon and its workers find the held files.
type View struct {
	Path string
	// mirror is a temporary folder that stands for dir, or is empty.
	mirror, dir string
}

// View returns the model's own path if that can be relied on, and otherwise makes a mirror.
func (h *Held) View() (View, error) {
	if !h.guarded && h.Current() {
		return View{Path: h.source}, nil
	}
	mirror, err := os.MkdirTemp("", "llmd-model-")
	if err != nil {
		return View{}, fault.Unavailable.Errorf("cannot make a temporary folder: %w", err)
	}
	v := View{Path: filepath.Join(mirror, strings.TrimPrefix(h.source, h.dir)), mirror: mirror, dir: h.dir}
	for name, f := range h.files {
		path := filepath.Join(mirror, name)
		if err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700)); f.text != nil {
			err = errors.Join(err, os.WriteFile(path, f.text, 0o600))
		} else if !f.info.IsDir() { // through which more could be reached
			err = errors.Join(err, os.Symlink(procPath(f.handle), path))
		}
	}
	if err != nil {
		v.Close()
		return View{}, fault.Unavailable.Errorf("cannot fill a temporary folder: %w", err)
	}
	return v, nil
}

// Explain makes an error name the model's own folder.
func (v View) Explain(err error) error {
	if v.mirror == "" {
		return err
	}
	return fault.Reword(err, v.mirror, v.dir)
}

// Close removes a mirror. Files that were opened through it stay open.
func (v View) Close() {
	_ = os.RemoveAll(v.mirror) // it holds little
}

// Close lets go of the files.
func (h *Held) Close() {
	for _, f := range h.files {
		_ = f.handle.Close() // it was never read or written
	}
}
