package tokenizer

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/rangetable"
)

// The patterns that nearly all models split words with, as hand-written
// scanners: linear in the text, and many times faster than a regex engine.
const (
	contractions = `(?i:'s|'t|'re|'ve|'m|'ll|'d)`
	spaces       = `\s*[\r\n]+|\s+(?!\S)|\s+`
	wordLead     = `[^\r\n\p{L}\p{N}]?`
	upperish     = `[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`
	lowerish     = `[\p{Ll}\p{Lm}\p{Lo}\p{M}]`

	gpt2Pattern   = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
	llama3Pattern = contractions + `|` + wordLead + `\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|` + spaces
	qwenPattern   = contractions + `|` + wordLead + `\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|` + spaces
	tekkenPattern = wordLead + upperish + `*` + lowerish + `+|` + wordLead + upperish + `+` + lowerish + `*|` +
		`\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|` + spaces
	qwen35Pattern = contractions + `|` + wordLead + `[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|` + spaces
	o200kPattern  = wordLead + upperish + `*` + lowerish + `+` + contractions + `?|` + wordLead + upperish + `+` + lowerish + `*` + contractions + `?|` +
		`\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|` + spaces
)

// A wordScanner returns the length of the word that a non-empty text starts with.
type wordScanner func(text string) int

var knownPatterns = map[string]wordScanner{
	gpt2Pattern:   gpt2Word,
	llama3Pattern: func(text string) int { return gpt4Word(text, 3, letter) },
	qwenPattern:   func(text string) int { return gpt4Word(text, 1, letter) },
	qwen35Pattern: func(text string) int { return gpt4Word(text, 1, letter|mark) },
	tekkenPattern: tekkenWord,
	o200kPattern:  o200kWord,
}

func scanWords(word wordScanner) preTokenizer {
	return func(_ *encoding, p piece, emit func(piece)) {
		for at := 0; at < len(p.text); {
			end := at + word(p.text[at:])
			p.emit(at, end, emit)
			at = end
		}
	}
}

func gpt2Word(text string) int {
	if n := contraction(text, func(a, b string) bool { return a == b }); n > 0 {
		return n
	}
	start := skipBlank(text)
	for _, set := range [...]class{letter, number, symbolic} {
		if end := skip(text, start, set); end > start {
			return end
		}
	}
	return spareLastSpace(text, skip(text, 0, whitespace))
}

func gpt4Word(text string, maxDigits int, letters class) int {
	if n := contraction(text, strings.EqualFold); n > 0 {
		return n
	}
	start := skipLead(text)
	if end := skip(text, start, letters); end > start || skip(text[:start], 0, letters) > 0 { // a mark may lead, or be the word
		return end
	}
	return nonWord(text, maxDigits, symbolic&^letters, "\r\n")
}

func tekkenWord(text string) int {
	if end := casedWord(text); end > 0 {
		return end
	}
	return nonWord(text, 1, symbolic, "\r\n/")
}

func o200kWord(text string) int {
	if end := casedWord(text); end > 0 {
		return end + contraction(text[end:], strings.EqualFold)
	}
	return nonWord(text, 3, symbolic, "\r\n/")
}

// casedWord matches capitals and then small letters, or returns 0.
func casedWord(text string) int {
	const upperSet, lowerSet = upper | caseless | mark, lower | caseless | mark
	start := skipLead(text)
	// Walk the capitals, noting where one last counted as lower case too.
	end, lastLower := start, 0
	if c, _ := classAt(text, 0); c == mark {
		lastLower = start
	}
	for {
		c, n := classAt(text, end)
		if c&upperSet == 0 {
			break
		}
		if end += n; c&lowerSet != 0 {
			lastLower = end
		}
	}
	switch tail := skip(text, end, lowerSet); {
	case tail > end:
		return tail
	case lastLower > 0:
		return lastLower
	case end > start:
		return end
	}
	return 0
}

// nonWord matches digits, or symbols and then any of tail, or white space.
func nonWord(text string, maxDigits int, symbols class, tail string) int {
	end := 0
	for range maxDigits {
		if c, n := classAt(text, end); c == number {
			end += n
		}
	}
	if end > 0 {
		return end
	}
	start := skipBlank(text)
	if end = skip(text, start, symbols); end > start {
		return len(text) - len(strings.TrimLeft(text[end:], tail))
	}
	end = skip(text, 0, whitespace)
	if last := strings.LastIndexAny(text[:end], "\r\n"); last >= 0 {
		return last + 1
	}
	return spareLastSpace(text, end)
}

// spareLastSpace leaves the last of several spaces to the word that follows.
func spareLastSpace(text string, end int) int {
	if _, n := utf8.DecodeLastRuneInString(text[:end]); n < end && end < len(text) {
		return end - n
	}
	return end
}

func contraction(text string, equal func(a, b string) bool) int {
	if !strings.HasPrefix(text, "'") {
		return 0
	}
	// One letter may have two bytes: the long s folds to s.
	for end := 2; end <= min(3, len(text)); end++ {
		for _, ending := range [...]string{"s", "t", "re", "ve", "m", "ll", "d"} {
			if equal(text[1:end], ending) {
				return end
			}
		}
	}
	return 0
}

func skipBlank(text string) int {
	if text[0] == ' ' {
		return 1
	}
	return 0
}

// skipLead passes the one character that may come before a word's letters.
func skipLead(text string) int {
	if c, n := classAt(text, 0); c&(letter|number|newline) == 0 {
		return n
	}
	return 0
}

// skip returns the end of the run of characters in set that starts at at.
func skip(text string, at int, set class) int {
	for {
		c, n := classAt(text, at)
		if c&set == 0 {
			return at
		}
		at += n
	}
}

// A class is a set of kinds of character. Each character is of one kind.
type class uint8

const (
	upper class = 1 << iota
	lower
	caseless
	mark
	number
	newline
	blank
	other

	letter     = upper | lower | caseless
	whitespace = newline | blank
	symbolic   = mark | other
)

var asciiClass = func() (classes [utf8.RuneSelf]class) {
	for r := range classes {
		classes[r] = classOf(rune(r))
	}
	return classes
}()

// classAt returns the kind and size of the character at text[at]: zeros at the end.
func classAt(text string, at int) (class, int) {
	if at == len(text) {
		return 0, 0
	}
	if text[at] < utf8.RuneSelf {
		return asciiClass[text[at]], 1
	}
	r, n := utf8.DecodeRuneInString(text[at:])
	return classOf(r), n
}

// The regex engine of the tokenizers package knows no newer characters.
var unicode16 = rangetable.Assigned("16.0.0")

func classOf(r rune) class {
	switch {
	case !unicode.Is(unicode16, r):
		return other
	case unicode.In(r, unicode.Lo, unicode.Lm):
		return caseless
	case unicode.IsLower(r):
		return lower
	case unicode.In(r, unicode.Lu, unicode.Lt):
		return upper
	case r == '\r' || r == '\n':
		return newline
	case unicode.IsSpace(r):
		return blank
	case unicode.IsNumber(r):
		return number
	case unicode.IsMark(r):
		return mark
	}
	return other
}
