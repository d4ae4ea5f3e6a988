package tokenizer

import (
	"crypto/rand"
	"strings"
	"unicode/utf8"
)

// quoteMark parts a control token while added tokens are looked for, and then vanishes.
// No text has it by chance, and it passes unchanged through a template and through JSON.
var quoteMark = rand.Text()[:10]

// steers reports whether a token is a part of a chat's frame. GGUF files of Gemma 4 call only some of those special.
func (t addedToken) steers() bool {
	return t.Special || strings.HasPrefix(t.Content, "<|") || strings.HasSuffix(t.Content, "|>")
}

// Quote returns a text that encodes as this one would if there were no control tokens, wherever in a prompt it is put.
func (t *Tokenizer) Quote(text string) string {
	var quoted strings.Builder
	done := 0
	for at := range len(text) {
		if t.controls.starts[text[at]] && t.controls.longestPrefix(text[at:]) != nil {
			_, size := utf8.DecodeRuneInString(text[at:])
			quoted.WriteString(text[done : at+size])
			quoted.WriteString(quoteMark)
			done = at + size
		}
	}
	if done == 0 {
		return text
	}
	return quoted.String() + text[done:]
}

func unquoting(next func(piece)) func(piece) {
	return func(p piece) {
		p.text = strings.ReplaceAll(p.text, quoteMark, "")
		p.emit(0, len(p.text), next)
	}
}
