package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/llmd/llmd/ctl/client"
)

const ggufFixtures = "../../quant/fixtures/testdata/llamacpp/"

func TestAnImportedGGUFModelChatsWithItsOwnTokenizerAndTemplate(t *testing.T) {
	d, dir := newHome(t).start(), t.TempDir()
	d.ok(os.CopyFS(dir, os.DirFS(ggufFixtures+"qwen3")))
	other, err := os.ReadFile(ggufFixtures + "qwen2/model.gguf")
	d.ok(err)
	d.ok(os.WriteFile(filepath.Join(dir, "other.gguf"), other, 0o600))

	var copies []string // the second must not replace the first
	for _, name := range []string{"model-00002-of-00003.gguf", "other.gguf"} {
		imported, err := d.Import(t.Context(), client.ImportRequest{Model: filepath.Join(dir, name)})
		d.ok(err)
		copies = append(copies, imported.Path)
	}
	d.fails("holds no tokenizer", "llmctl", "load", copies[1])
	if ready := d.llmctl("load", copies[0]); !strings.Contains(ready, "GGUF, Q4_0") {
		t.Errorf("load printed %q", ready)
	}
	got, err := d.Complete(t.Context(), client.GenerateRequest{
		Model: "model", MaxTokens: new(1), Input: client.Input{Messages: []client.Message{client.TextMessage("user", "abc z")}},
	})
	if d.ok(err); !slices.Equal(got.PromptTokenIDs, []int32{38, 37, 2, 36, 25, 39}) {
		t.Errorf("the prompt is %v", got.PromptTokenIDs)
	}
}

// ggufHub has the split fixture as Q4_K_M, its first part alone as Q5_0, one without a tokenizer as Q6_K, and a Q8_0 that nobody may ask for.
func ggufHub(t *testing.T) *httptest.Server {
	const commit = "0123456789012345678901234567890123456789"
	mux := http.NewServeMux()
	mux.HandleFunc("/api/models/org/m-GGUF/revision/main", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprintf(w, `{"sha": %q, "siblings": [{"rfilename": "m-Q8_0.gguf"}, {"rfilename": "m-Q6_K.gguf"}, {"rfilename": "m-Q5_0-00001-of-00003.gguf"}`, commit)
		for part := range 3 {
			_, _ = fmt.Fprintf(w, `, {"rfilename": "Q4_K_M/m-Q4_K_M-%05d-of-00003.gguf"}`, part+1)
		}
		_, _ = fmt.Fprint(w, "]}")
	})
	mux.HandleFunc("/org/m-GGUF/resolve/"+commit+"/{name...}", func(w http.ResponseWriter, r *http.Request) {
		data, err := os.ReadFile(ggufFixtures + strings.NewReplacer("Q4_K_M/m-Q4_K_M", "qwen3/model", "m-Q6_K", "qwen2/model").Replace(r.PathValue("name")))
		if err != nil {
			t.Error("the hub was asked for ", r.URL)
		}
		w.Header().Set("X-Repo-Commit", commit)
		w.Header().Set("ETag", fmt.Sprintf(`"%x"`, sha256.Sum256(data)))
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server
}

func TestATagLoadsJustItsFilesAndThenNeedsNoHub(t *testing.T) {
	h, hub := newHome(t), ggufHub(t)
	h.env = append(h.command("llmd").Env, "HF_HUB_OFFLINE=0", "HF_ENDPOINT="+hub.URL)
	d := h.start()
	d.fails("lacks m-Q5_0-00002-of-00003.gguf", "llmctl", "load", "org/m-GGUF:Q5_0")
	d.fails("m-Q8_0", "llmctl", "load", "org/m-GGUF:Q2_K")
	for range 2 {
		if ready := d.llmctl("load", "org/m-GGUF:Q4_K_M", "--name", "m"); !strings.Contains(ready, "GGUF, Q4_0") {
			t.Errorf("load printed %q", ready)
		}
		d.llmctl("gen", "abc", "--max-tokens", "1")
		d.llmctl("unload", "m")
		hub.Close()
	}
}

func TestAGGUFFilesTokenizerIsRefusedBeforeTheDownloadAndInADryRun(t *testing.T) {
	h, cache := newHome(t), t.TempDir()
	h.env = append(h.command("llmd").Env, "HF_HUB_OFFLINE=0", "HF_HUB_CACHE="+cache, "HF_ENDPOINT="+ggufHub(t).URL)
	d := h.start()
	const says = "llmctl: org/m-GGUF/m-Q6_K.gguf holds no tokenizer"
	d.fails(says, "llmctl", "load", "org/m-GGUF:Q6_K", "--dry-run")
	d.fails(says, "llmctl", "load", "org/m-GGUF:Q6_K")
	if blobs, _ := filepath.Glob(cache + "/*/blobs/*"); len(blobs) > 0 {
		t.Errorf("it downloaded %q", blobs)
	}
	d.llmctl("load", "org/m-GGUF:Q6_K", "--dry-run", "--load-format", "dummy")
}

func TestAPullThatCannotReachTheHubSaysSo(t *testing.T) {
	const name = "org/m-GGUF:Q4_K_M"
	h, hub := newHome(t), ggufHub(t)
	h.env = append(h.command("llmd").Env, "HF_HUB_OFFLINE=0", "HF_ENDPOINT="+hub.URL)
	d := h.start()
	pull := func() string {
		out, err := d.command(filepath.Join(bin, "llmctl"), "pull", name).CombinedOutput()
		d.ok(err)
		return string(out)
	}
	folder := pull()
	hub.Close()
	if got := pull(); strings.Contains(folder, "Note") || !strings.HasPrefix(got, "Note: using the cached commit") || !strings.HasSuffix(got, folder) {
		t.Errorf("pull printed %q, and without the hub %q", folder, got)
	}
}

func TestAHubNameMayStartWithTheHubsAddress(t *testing.T) {
	const name = "org/m-GGUF:Q4_K_M"
	h := newHome(t)
	h.env = append(h.command("llmd").Env, "HF_HUB_OFFLINE=0", "HF_ENDPOINT="+ggufHub(t).URL)
	config := filepath.Join(h.dir, "llmd.toml")
	h.ok(os.WriteFile(config, []byte("[models.declared]\nmodel = 'huggingface.co/"+name+"'"), 0o600))
	d := h.startAs(h.command(filepath.Join(bin, "llmd"), "--config", config))
	d.llmctl("pull", "https://huggingface.co/"+name)
	d.llmctl("gen", "-m", "declared", "abc", "--max-tokens", "1")
	d.llmctl("load", "hf.co/"+name)
	_, err := d.Load(t.Context(), client.LoadRequest{Model: "https://hf.co/" + name})
	d.ok(err)
	d.fails("the known ones are declared, "+name+"\n", "llmctl", "unload", "hf.co/org/other")
	d.llmctl("chat", "-m", "hf.co/"+name)
	d.fails("first unload declared and "+name, "llmctl", "rm", "hf.co/org/m-GGUF")
	d.llmctl("unload", "hf.co/"+name)
	d.stop(syscall.SIGTERM)

	s := h.serve("huggingface.co/" + name + " --port 0")
	for _, model := range []string{name, "hf.co/" + name, "huggingface.co/" + name} {
		h.wantStatus(s.address, "", model, http.StatusOK)
		card, err := http.Get("http://" + s.address + "/v1/models/" + model)
		h.ok(err)
		if h.ok(card.Body.Close()); card.StatusCode != http.StatusOK {
			t.Errorf("the card of %s: %s", model, card.Status)
		}
	}
	h.ok(s.cmd.Process.Signal(syscall.SIGTERM))
	h.ok(s.cmd.Wait())
}
