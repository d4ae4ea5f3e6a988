package tokenizer

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func corpusLines() []string {
	return strings.SplitAfter(string(must(os.ReadFile(filepath.Join("testdata", "corpus.txt")))), "\n")
}

func TestRecalledIDsAreTheSameWhateverSurroundsThem(t *testing.T) {
	lines := corpusLines()
	for _, name := range families {
		tok := family(name)
		parts := []string{" ", "\n", "a", strings.Join(lines[:2], ""), " " + strings.Join(lines[2:5], ""), strings.Repeat("word ", 20)}
		for _, token := range tok.rawTokens.sorted[:min(4, len(tok.rawTokens.sorted))] {
			parts = append(parts, token.Content, token.Content)
		}
		rapid.Check(t, func(t *rapid.T) {
			text, special := strings.Join(rapid.SliceOfN(rapid.SampledFrom(parts), 0, 8).Draw(t, "parts"), ""), rapid.Bool().Draw(t, "special")
			got := must(tok.For("user").Encode(text, special))
			if want := must(tok.Encode(text, special)); !slices.Equal(got, want) {
				t.Fatalf("%s gives %v, and afresh %v", name, got, want)
			}
			clear(got) // the caller owns them
		})
	}
}

func TestUsersShareNoRecalledIDs(t *testing.T) {
	tok, text := family("llama3"), strings.Repeat("word ", 20)
	want := must(tok.For("one").Encode(text, false))
	for _, ids := range tok.recent.young {
		clear(ids)
	}
	own, other := must(tok.For("one").Encode(text, false)), must(tok.For("other").Encode(text, false))
	if slices.Max(own) != 0 || !slices.Equal(other, want) {
		t.Errorf("with the first user's entry cleared, that user gets %v and another %v", own, other)
	}
}

func TestRecalledIDsStayWithinBoundsAndKeepWhatIsUsed(t *testing.T) {
	var r recent
	ids, used := make([]int32, 50_000), recentKey{first: true}
	r.put(used, ids)
	r.put(recentKey{}, make([]int32, generationBytes))
	for i := range 200 {
		r.put(recentKey{text: digest{byte(i), 1}}, ids)
		if _, ok := r.get(used); !ok || (len(r.young)+len(r.old))*sizeOfEntry(ids) > 2*generationBytes {
			t.Fatalf("after %d texts there are %d entries, and the one in use is kept: %v", i, len(r.young)+len(r.old), ok)
		}
	}
	if _, ok := r.get(recentKey{}); ok {
		t.Error("an entry above the bound was kept")
	}
}

func BenchmarkNextTurn(b *testing.B) {
	tok, lines := family("smollm"), corpusLines()
	var chat strings.Builder
	for i := 0; chat.Len() < 128<<10; i++ {
		fmt.Fprint(&chat, "<|im_start|>user\n", i, strings.Join(lines[i%(len(lines)-4):][:4], ""), "<|im_end|>\n")
	}
	for name, client := range map[string]Client{"afresh": tok.Forgetful(), "recalled": tok.For("user")} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				must(client.Encode(chat.String(), false))
			}
		})
	}
}
