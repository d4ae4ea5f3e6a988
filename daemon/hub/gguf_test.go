package hub

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func (h *fakeHub) list(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	defer h.mu.Unlock()
	commit, known := h.refs[r.PathValue("revision")]
	if !known {
		refuse(w, http.StatusNotFound, "RevisionNotFound")
		return
	}
	var siblings []map[string]string
	for name := range h.commits[commit] {
		siblings = append(siblings, map[string]string{"rfilename": name})
	}
	_ = json.NewEncoder(w).Encode(map[string]any{"sha": commit, "siblings": siblings})
}

// ggufFile has one key, with a text of that length, and then data.
func ggufFile(length int, data string) string {
	le := binary.LittleEndian
	header := le.AppendUint64(le.AppendUint64(le.AppendUint32([]byte("GGUF"), 3), 0), 1)
	header = le.AppendUint64(le.AppendUint32(append(le.AppendUint64(header, 1), 'k'), 8), uint64(length))
	return string(header) + strings.Repeat("v", length) + data
}

func ggufRepository() files {
	return files{
		configFile: "{}", "m-Q4_K_M.gguf": ggufFile(firstRead, strings.Repeat("4", 5*firstRead)), "m-Q4_K_S.gguf": "s",
		"m.f16.gguf": "f", "m-BF16.gguf": "b", "mmproj-m-F16.gguf": "p", "a-Q2_K.gguf": "a", "b-Q2_K.gguf": "b",
		"Q8_0/m-Q8_0-00001-of-00002.gguf": "1", "Q8_0/m-Q8_0-00002-of-00002.gguf": "2", "m-Q6_K-00001-of-00002.gguf": "1",
	}
}

func TestATagFetchesJustItsFiles(t *testing.T) {
	repo := ggufRepository()
	for tag, names := range map[string][]string{
		"q4_k_m": {"m-Q4_K_M.gguf"}, "F16": {"m.f16.gguf"}, "a-Q2_K.gguf": {"a-Q2_K.gguf"},
		"Q8_0@main": {"Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"},
	} {
		h, want := newHub(t, repo), files{}
		for _, name := range names {
			want[name] = repo[name]
		}
		ref, err := ParseRef("org/model:" + tag)
		if err != nil || ref.String() != "org/model:"+tag {
			t.Fatalf("got %v, %v", ref, err)
		}
		for _, h.client.Offline = range []bool{false, true} {
			snap, err := h.client.Fetch(t.Context(), ref, Options{})
			if err != nil || snap.Path() != filepath.Join(snap.Dir, names[0]) {
				t.Fatalf("%s: got %+v, %v", tag, snap, err)
			}
			checkFolder(t, snap.Dir, want)
		}
	}
}

func TestBadTagsAreExplained(t *testing.T) {
	h := newHub(t, ggufRepository())
	for tag, says := range map[string]string{"Q5_0": "m-Q4_K_M, m-Q4_K_S", "Q2_K": `"a-Q2_K.gguf" "b-Q2_K.gguf"`, "Q6_K": "lacks m-Q6_K-00002-of-00002.gguf"} {
		if _, err := h.client.Fetch(t.Context(), Ref{Repo: testRef.Repo, Tag: tag}, Options{}); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s: got %v, want %q", tag, err, says)
		}
	}
	for _, name := range []string{"org/model:", "org/model:../x", "org/model@main:Q4_0"} {
		if _, err := ParseRef(name); !errors.Is(err, ErrBadName) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestHeadersOfAGGUFFileLeaveItsEndHollow(t *testing.T) {
	repo := ggufRepository()
	snap, err := newHub(t, repo).client.Headers(t.Context(), Ref{Repo: testRef.Repo, Tag: "Q4_K_M"}, Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer snap.Close()
	got, err := os.ReadFile(snap.Path())
	if err != nil || len(got) != len(repo[snap.File]) || !strings.HasPrefix(string(got), ggufFile(firstRead, "")) || got[len(got)-1] != 0 || snap.Size != int64(len(got)) {
		t.Errorf("got %d bytes, %+v, %v", len(got), snap, err)
	}
}

// pull returns the commit that a name comes to, or "" if it fails.
func (h *fakeHub) pull(name string) string {
	ref, _ := ParseRef(testRef.Repo + name) // Fetch checks it again
	snap, _ := h.client.Fetch(h.t.Context(), ref, Options{})
	return snap.Commit
}

func TestAModelOutlivesThePullOfAnotherTagAtALaterCommit(t *testing.T) {
	repo := wholeModel()
	repo["m-Q4_0.gguf"], repo["m-Q5_0.gguf"], repo["m-Q8_0.gguf"] = "4", "5", "8"
	h := newHub(t, repo)
	first := h.pull("")
	h.pull(":Q4_0")
	second := h.push("main", repo)
	h.pull(":Q4_0")
	// Neither another branch's commits nor one that was named by its hash may stand in for main's.
	proposed := h.push("refs/pr/1", repo)
	h.pull(":Q4_0@refs/pr/1")
	h.pull(":Q5_0@refs/pr/1")
	h.pull(":Q4_0@" + h.push("refs/pr/1", repo))
	h.push("refs/pr/1", repo)
	h.pull(":Q8_0@refs/pr/1")
	third := h.push("main", repo)
	h.pull(":Q8_0")

	h.hub.Close()
	for _, h.client.Offline = range []bool{false, true} {
		for name, want := range map[string]string{
			"": first, ":Q4_0": second, ":Q8_0": third, ":Q5_0": "", ":Q5_0@refs/pr/1": proposed, ":Q4_0@" + third: "", ":Q4_0@v2": "",
		} {
			if got := h.pull(name); got != want {
				t.Errorf("%q, offline %t: got the commit %q, want %q", name, h.client.Offline, got, want)
			}
		}
		if snap, _ := h.client.Fetch(t.Context(), Ref{Repo: testRef.Repo, Tag: "Q4_0"}, Options{}); len(snap.Notes) != 1 {
			t.Errorf("offline %t: the notes are %q", h.client.Offline, snap.Notes)
		}
	}
}

func TestATagThatWasLeftBehindCatchesUpOnline(t *testing.T) {
	h := newHub(t, files{"m-Q4_0.gguf": "old"})
	h.pull(":Q4_0")
	moved := h.push("main", files{"m-Q4_0.gguf": "new", "m-Q8_0.gguf": "8"})
	if h.pull(":Q8_0") != moved || h.pull(":Q4_0") != moved {
		t.Error("a tag stayed at the commit before")
	}
}
