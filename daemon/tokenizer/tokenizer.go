// Package tokenizer turns text into token ids and back, from a model's
// tokenizer.json, tekken.json or tokenizer.model. It covers byte-level and
// byte-fallback BPE, gives the same ids as each format's own library, and
// refuses by name what it does not cover.
package tokenizer

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"
	"unicode/utf8"
)

// MaxText is the most bytes that Encode takes: about four million tokens.
const MaxText = 16 << 20

// A Tokenizer is safe for concurrent use.
type Tokenizer struct {
	// The stages of encoding, in order.
	rawTokens        addedTokens
	normalize        normalizer
	normalizedTokens addedTokens
	preTokenizers    []preTokenizer
	model            *bpe
	prefix, suffix   []int32
	// controls are the tokens that Quote hides from the first stages.
	controls addedTokens

	decoded      stringList
	special      []bool
	specialIDs   []int32
	leadingSpace bool

	named   map[string]string
	eos     int32
	mistral *Mistral

	recent recent
}

// Encode returns the ids of text. With addSpecial it also adds the tokens that
// the model expects around plain text, such as BOS. A rendered chat template
// already has those.
func (t *Tokenizer) Encode(text string, addSpecial bool) ([]int32, error) {
	return t.Forgetful().Encode(text, addSpecial)
}

// Encode is [Tokenizer.Encode].
func (c Client) Encode(text string, addSpecial bool) ([]int32, error) {
	t := c.Tokenizer
	if len(text) > MaxText {
		return nil, fmt.Errorf("the text has %d bytes and the limit is %d; shorten it", len(text), MaxText)
	}
	if !utf8.ValidString(text) {
		return nil, errors.New("the text is not valid UTF-8; convert it first, for example with iconv")
	}
	e := &encoding{ids: make([]int32, 0, len(text)/4+8), seen: map[string]span{}, began: time.Now()}
	if addSpecial {
		e.ids = append(e.ids, t.prefix...)
	}

	next := func(p piece) { t.model.encode(e, p.text) }
	for i := len(t.preTokenizers) - 1; i >= 0; i-- {
		stage, emit := t.preTokenizers[i], next
		next = func(p piece) { stage(e, p, emit) }
	}
	next = unquoting(next)
	t.rawTokens.split(e, piece{text, true}, c.recalling(e, func(p piece) {
		var err error
		if p.text, err = t.normalize.apply(p.text); err != nil {
			e.err = err
			return
		}
		t.normalizedTokens.split(e, p, next)
	}))
	if e.err != nil {
		return nil, e.err
	}

	if addSpecial {
		e.ids = append(e.ids, t.suffix...)
	}
	return e.ids, nil
}

// encoding is the state of one call of Encode.
type encoding struct {
	ids   []int32
	err   error
	began time.Time

	seen map[string]span // where in ids each short word was first encoded

	// Scratch space, reused from word to word.
	spelling []byte
	symbols  []symbol
	queue    mergeQueue
}

type span struct{ start, end int32 }

// A piece is a part of the text that no token reaches out of.
type piece struct {
	text  string
	first bool // it starts the whole text
}

// emit passes p.text[start:end] on, unless that is empty.
func (p piece) emit(start, end int, to func(piece)) {
	if start < end {
		to(piece{p.text[start:end], p.first && start == 0})
	}
}

// Decode returns the text of ids, with U+FFFD for bytes that are not UTF-8.
func (t *Tokenizer) Decode(ids []int32, skipSpecial bool) string {
	var raw []byte
	for _, id := range ids {
		if !skipSpecial || !t.IsSpecial(id) {
			raw = append(raw, t.Bytes(id)...)
		}
	}
	text, rest := AppendValid(make([]byte, 0, len(raw)), raw)
	if len(rest) > 0 {
		text = utf8.AppendRune(text, utf8.RuneError)
	}
	if t.leadingSpace {
		return strings.TrimPrefix(string(text), " ")
	}
	return string(text)
}

// AppendValid appends raw to text, with one U+FFFD for each broken character,
// as Python and Rust decode. It stops before a last character that more bytes
// could complete, and returns that as rest.
func AppendValid(text, raw []byte) (valid, rest []byte) {
	if utf8.Valid(raw) {
		return append(text, raw...), nil
	}
	for len(raw) > 0 && utf8.FullRune(raw) {
		r, n := utf8.DecodeRune(raw)
		if r == utf8.RuneError && n == 1 {
			// Skip the longest run that began like a character.
			for n < len(raw) && !utf8.FullRune(raw[:n+1]) {
				n++
			}
		}
		text, raw = utf8.AppendRune(text, r), raw[n:]
	}
	return text, raw
}

// Size is one more than the highest id. A model may have more logits than that.
func (t *Tokenizer) Size() int { return len(t.special) }

// Bytes returns what a token adds to the text, which may be part of a
// character. It is empty for an id that has no token. Do not change it.
func (t *Tokenizer) Bytes(id int32) []byte {
	if id < 0 || int(id) >= t.Size() {
		return nil
	}
	return t.decoded.at(int(id))
}

// Table returns the bytes of all tokens end to end, where each of them ends, and
// the special ones' ids. Do not change them.
func (t *Tokenizer) Table() (bytes []byte, ends []uint32, special []int32) {
	return t.decoded.data, t.decoded.ends, t.specialIDs
}

// IsSpecial reports whether id is a control token, such as BOS.
func (t *Tokenizer) IsSpecial(id int32) bool {
	return id >= 0 && int(id) < t.Size() && t.special[id]
}

// DropsLeadingSpace reports whether decoding drops one space from the start of
// a text, which undoes the one that encoding puts there.
func (t *Tokenizer) DropsLeadingSpace() bool { return t.leadingSpace }

// EOS returns the tokenizer's end-of-sequence token. The model's
// generation_config.json may name more.
func (t *Tokenizer) EOS() (id int32, ok bool) { return t.eos, t.eos != noToken }

// SpecialTokens returns the named tokens as chat templates see them, such as
// "bos_token": "<s>".
func (t *Tokenizer) SpecialTokens() map[string]string { return maps.Clone(t.named) }
