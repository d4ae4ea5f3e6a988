package modelfiles

import (
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/llmd/llmd/daemon/fault"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func write(dir, name, text string) {
	must(0, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
}

func folder(t *testing.T) string {
	dir := must(filepath.EvalSymlinks(t.TempDir()))
	for _, name := range []string{"config.json", "model.safetensors", "trainer_state.json"} {
		write(dir, name, name)
	}
	return dir
}

func TestOnlyAModelsOwnFilesCountAsChanges(t *testing.T) {
	for name, c := range map[string]struct {
		change           func(dir string)
		current, weights bool
	}{
		"another program's file": {func(dir string) { write(dir, "trainer_state.json", "") }, true, true},
		"an edited config":       {func(dir string) { write(dir, "config.json", "") }, false, true},
		"a new template":         {func(dir string) { write(dir, "chat_template.jinja", "") }, false, true},
		"deleted":                {func(dir string) { must(0, os.RemoveAll(dir)) }, false, true},
		"weights written over":   {func(dir string) { write(dir, "model.safetensors", "") }, false, false},
	} {
		dir := folder(t)
		h := must(Hold(filepath.Join(dir, "config.json"), nil))
		c.change(dir)
		v := must(h.View())
		if h.Current() != c.current || (h.CheckWeights() == nil) != c.weights || string(must(os.ReadFile(v.Path))) != "config.json" {
			t.Errorf("%s: current %v, weights %v", name, h.Current(), h.CheckWeights())
		}
		v.Close()
		h.Close()
	}
}

func TestShardsInOtherFoldersAreHeldToo(t *testing.T) {
	dir := folder(t)
	must(0, os.Mkdir(filepath.Join(dir, "part"), 0o700))
	write(dir, "part/two.safetensors", "two")
	write(dir, indexName, `{"weight_map": {"a": "part/two.safetensors", "b": "../outside.safetensors"}}`)
	h := must(Hold(dir, func(string) bool { return true }))
	defer h.Close()
	v := must(h.View())
	defer v.Close()
	if got := must(os.ReadFile(filepath.Join(v.Path, "part/two.safetensors"))); string(got) != "two" || !h.Current() || len(h.nested) != 1 {
		t.Errorf("got %q, of %q", got, h.nested)
	}
}

func TestAGuardedModelIsReadOnlyAsItWasChecked(t *testing.T) {
	dir, private := folder(t), folder(t)
	write(private, "model.safetensors", "private")
	readable := func(path string) bool { return !strings.HasPrefix(path, private) }
	h := must(Hold(dir, readable))
	defer h.Close()
	weights := filepath.Join(dir, "model.safetensors")
	must(0, os.Remove(weights))
	must(0, os.Symlink(filepath.Join(private, "model.safetensors"), weights))

	v := must(h.View())
	defer v.Close()
	if got := string(must(os.ReadFile(filepath.Join(v.Path, "model.safetensors")))); got != "model.safetensors" {
		t.Errorf("the weights are %q", got)
	}
	if _, err := os.Stat(filepath.Join(v.Path, "trainer_state.json")); err == nil {
		t.Error("a file that was not checked can be read")
	} else if err = v.Explain(err); !strings.Contains(err.Error(), dir) {
		t.Errorf("%q does not name the folder", err)
	}
	for _, source := range []string{dir, private, filepath.Join(private, "nowhere")} {
		_, err := Hold(source, readable)
		if kind, field := fault.Of(err); kind != fault.PermissionDenied || field != "model" {
			t.Errorf("%s: got %v", source, err)
		}
	}
}

func TestAGGUFFileDoesNotDependOnItsNeighbours(t *testing.T) {
	dir := folder(t)
	for _, name := range []string{"m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "other.gguf", "firmware.bin"} {
		write(dir, name, name)
	}
	h, err := Hold(filepath.Join(dir, "m-00002-of-00002.gguf"), func(path string) bool { return path == dir || strings.HasPrefix(path, dir+"/m-") })
	if err != nil {
		t.Fatal(err)
	}
	defer h.Close()
	if write(dir, "model.safetensors", "a download that goes on"); !h.Current() || h.CheckWeights() != nil {
		t.Errorf("current %v, weights %v", h.Current(), h.CheckWeights())
	}
	if write(dir, "m-00001-of-00002.gguf", ""); h.Current() || h.CheckWeights() == nil {
		t.Error("a part was written over unnoticed")
	}
}

func TestAGGUFModelsFingerprintHasItsHeadersAndItsWeights(t *testing.T) {
	// fingerprint takes that of a split model, in a folder with another model's settings.
	fingerprint := func(stem, part string, change func(data []byte)) map[string]string {
		dir := t.TempDir()
		write(dir, "config.json", stem)
		for _, number := range []string{"1", "2", "3"} {
			suffix := "-0000" + number + "-of-00003.gguf"
			data := must(os.ReadFile("../../quant/fixtures/testdata/llamacpp/qwen3/model" + suffix))
			if number == part {
				change(data)
			}
			write(dir, stem+suffix, string(data))
		}
		h := must(Hold(dir, nil))
		defer h.Close()
		return must(h.Fingerprint(filepath.Join(dir, stem+"-00001-of-00003.gguf")))
	}
	base := fingerprint("m", "", nil)
	if !maps.Equal(base, fingerprint("renamed", "", nil)) {
		t.Error("a copy under another name differs")
	}
	if maps.Equal(base, fingerprint("m", "3", func(data []byte) { clear(data[len(data)/4:]) })) {
		t.Error("other weights go unnoticed")
	}
	if maps.Equal(base, fingerprint("m", "1", func(data []byte) { data[bytes.Index(data, []byte("eos_token"))]++ })) {
		t.Error("another header goes unnoticed")
	}
}
