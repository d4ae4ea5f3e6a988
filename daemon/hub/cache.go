package hub

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// cache is one repository's part of the standard hub cache:
//
//	models--org--name/refs/REVISION          the commit
//	                  blobs/HASH             the content; HASH.incomplete while it arrives
//	                  snapshots/COMMIT/FILE  a relative link to the blob
//	                  .no_exist/COMMIT/FILE  the commit has no such file
//	                  .former/REVISION       llmd's own: the commits before, one to a line
//	.locks/models--org--name/HASH.lock       flocked by whoever writes the blob
//
// Modes are left to the umask, as Python leaves them, so that a group can share a cache.
type cache struct {
	dir, locks string
	// tag, if set, picks one GGUF model from the repository.
	tag string
}

func openCache(root, repo string) (cache, error) {
	root, err := filepath.Abs(root)
	folder := "models--" + strings.ReplaceAll(repo, "/", "--")
	return cache{dir: filepath.Join(root, folder), locks: filepath.Join(root, ".locks", folder)}, err
}

func (c cache) file(commit, name string) string {
	return filepath.Join(c.dir, "snapshots", commit, name)
}
func (c cache) blob(hash string) string    { return filepath.Join(c.dir, "blobs", hash) }
func (c cache) partial(hash string) string { return c.blob(hash) + ".incomplete" }
func (c cache) former(revision string) string {
	return filepath.Join(c.dir, ".former", revision)
}
func (c cache) absence(commit, name string) string {
	return filepath.Join(c.dir, ".no_exist", commit, name)
}

// sizeOf returns -1 for a missing file or a dangling link.
func sizeOf(path string) int64 {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return -1
	}
	return info.Size()
}

func (c cache) has(commit, name string) bool   { return sizeOf(c.file(commit, name)) >= 0 }
func (c cache) lacks(commit, name string) bool { return sizeOf(c.absence(commit, name)) >= 0 }

// commitOf returns what a revision last stood for, or "".
func (c cache) commitOf(revision string) string {
	if commitPattern.MatchString(revision) {
		return revision
	}
	data, _ := os.ReadFile(filepath.Join(c.dir, "refs", revision))
	if commit := strings.TrimSpace(string(data)); commitPattern.MatchString(commit) {
		return commit
	}
	return ""
}

// model returns a commit's snapshot if it can be loaded, or says what it lacks.
func (c cache) model(commit string) (Snapshot, error) {
	if c.tag != "" {
		return c.ggufModel(commit)
	}
	if commit == "" || !c.has(commit, configFile) && !c.has(commit, paramsFile) {
		return Snapshot{}, fmt.Errorf("%s has no copy of that revision", filepath.Dir(c.dir))
	}
	weights, err := c.weightFiles(commit)
	if err != nil {
		return Snapshot{}, err
	}
	if !slices.ContainsFunc(tokenizerFiles, func(name string) bool { return c.has(commit, name) }) {
		return Snapshot{}, errors.New("the cached copy lacks " + anyTokenizer)
	}
	for _, name := range weights {
		if !c.has(commit, name) {
			return Snapshot{}, fmt.Errorf("the cached copy lacks %s", name)
		}
	}
	snap := Snapshot{Dir: c.file(commit, ""), Commit: commit}
	for _, name := range append(weights, sideFiles...) {
		snap.Size += max(0, sizeOf(c.file(commit, name)))
	}
	// Another tool may have fetched only a part, and nearly every model has these two.
	for _, name := range []string{"generation_config.json", "tokenizer_config.json"} {
		if !c.has(commit, name) && !c.lacks(commit, name) {
			snap.Notes = append(snap.Notes, fmt.Sprintf("the cached copy has no %s, so the model's own defaults may be missing; pull it again when the hub can be reached", name))
		}
	}
	return snap, nil
}

// formerCommits lists what a revision stood for before llmd moved it, the latest first.
func (c cache) formerCommits(revision string) []string {
	data, _ := os.ReadFile(c.former(revision)) // most have never moved
	return slices.DeleteFunc(strings.Fields(string(data)), func(line string) bool { return !commitPattern.MatchString(line) })
}

// latestModel is model for the commit that a revision stands for, or for the last before it that has the model.
// A repository's GGUF files and safetensors share their refs, so fetching one moves them for all.
func (c cache) latestModel(revision, commit string) (Snapshot, error) {
	current, lack := c.model(commit)
	if lack == nil {
		return current, nil
	}
	for _, former := range c.formerCommits(revision) {
		if older, err := c.model(former); err == nil {
			return older, nil
		}
	}
	return Snapshot{}, lack
}

func (c cache) setRef(revision, commit string) error {
	old := c.commitOf(revision)
	if old == commit {
		return nil
	} else if old != "" {
		lines := strings.Join(slices.Insert(c.formerCommits(revision), 0, old), "\n")
		if err := putText(c.former(revision), lines); err != nil {
			return err
		}
	}
	return putText(filepath.Join(c.dir, "refs", revision), commit)
}

// noteAbsent saves later calls a request. A read-only cache works without it.
func (c cache) noteAbsent(commit, name string) {
	_ = putText(c.absence(commit, name), "")
}

func putText(path, text string) error {
	return replace(path, func(temp string) error { return os.WriteFile(temp, []byte(text), 0o666) })
}

func (c cache) link(commit string, f file) error {
	path := c.file(commit, f.name)
	target, err := filepath.Rel(filepath.Dir(path), c.blob(f.hash))
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	// Another fetch may have finished, and its caller should find no temporary name in the snapshot.
	_ = os.Symlink(target, path)
	if current, _ := os.Readlink(path); current == target {
		return nil
	}
	return replace(path, func(temp string) error { return os.Symlink(target, temp) })
}

// replace puts what create makes at path in one step, so that no reader sees half of it.
func replace(path string, create func(temp string) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	temp := filepath.Join(filepath.Dir(path), "."+rand.Text())
	err := create(temp)
	if err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		_ = os.Remove(temp)
	}
	return err
}

// lock takes the lock that huggingface_hub takes for a blob; closing the file releases it.
// It polls, as a blocked flock cannot be cancelled, and calls waiting at each refusal.
func (c cache) lock(ctx context.Context, hash string, waiting func()) (*os.File, error) {
	if err := os.MkdirAll(c.locks, 0o777); err != nil {
		return nil, err
	}
	path := filepath.Join(c.locks, hash+".lock")
	for {
		f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
		if err != nil {
			return nil, err
		}
		err = unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil && stillAt(f, path) {
			return f, nil
		}
		_ = f.Close()
		if err != nil && !errors.Is(err, unix.EWOULDBLOCK) {
			return nil, fmt.Errorf("lock %s: %w; set HF_HUB_CACHE to a folder whose file system has locks", path, err)
		}
		waiting()
		if err := sleep(ctx, 50*time.Millisecond); err != nil {
			return nil, err
		}
	}
}

// stillAt guards against versions of Python's filelock that delete the file on release.
func stillAt(f *os.File, path string) bool {
	held, err1 := f.Stat()
	named, err2 := os.Stat(path)
	return err1 == nil && err2 == nil && os.SameFile(held, named)
}

// reserve refuses a download that the disk cannot hold.
func (c cache) reserve(need int64) error {
	blobs := c.blob("")
	if err := os.MkdirAll(blobs, 0o777); err != nil {
		return fmt.Errorf("%w; set HF_HUB_CACHE to a folder that llmd can write", err)
	}
	var disk unix.Statfs_t
	if err := unix.Statfs(blobs, &disk); err != nil {
		return fmt.Errorf("free space of %s: %w", blobs, err)
	}
	// Some network and FUSE file systems report no size at all.
	if free := disk.Bavail * uint64(disk.Bsize); disk.Blocks > 0 && uint64(need) > free {
		return c.full(fmt.Sprintf("the download needs %s more and %s is free", humanize.Bytes(uint64(need)), humanize.Bytes(free)))
	}
	return nil
}

func (c cache) full(detail string) error {
	return fmt.Errorf("%w in %s: %s; free some, or set HF_HUB_CACHE to a folder on another disk", ErrNoSpace, filepath.Dir(c.dir), detail)
}
