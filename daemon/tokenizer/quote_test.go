package tokenizer

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestQuotedTextEncodesAsIfThereWereNoControlTokens(t *testing.T) {
	for _, name := range families {
		tok, plain := family(name), family(name)
		for _, tokens := range []*addedTokens{&plain.rawTokens, &plain.normalizedTokens} {
			*tokens = newAddedTokens(slices.DeleteFunc(tokens.sorted, addedToken.steers))
		}
		parts := []string{" ", "\n", "é", "<", ">", strings.Repeat("word ", 20)}
		for _, token := range tok.controls.sorted[:2] {
			parts = append(parts, token.Content, token.Content[:2], token.Content[2:])
		}
		rapid.Check(t, func(t *rapid.T) {
			text := strings.Join(rapid.SliceOfN(rapid.SampledFrom(parts), 0, 8).Draw(t, "parts"), "")
			if got, want := must(tok.For("user").Encode(tok.Quote(text), true)), must(plain.Encode(text, true)); !slices.Equal(got, want) {
				t.Fatalf("%s gives %v, want %v", name, got, want)
			}
		})
	}
}
