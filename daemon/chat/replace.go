package chat

import (
	"encoding/json/jsontext"
	"errors"
	"io"
	"strings"
)

// replaceInJSON passes each string or each number, as it is spelled, through replace, and leaves all else as it is.
// It stops where the text is not JSON.
func replaceInJSON(text string, kind jsontext.Kind, replace func(spelled string) string) (_ string, isJSON bool) {
	var replaced strings.Builder
	done := 0
	for dec := jsontext.NewDecoder(strings.NewReader(text), jsontext.AllowDuplicateNames(true)); ; {
		var value jsontext.Value
		var err error
		if dec.PeekKind() == kind {
			value, err = dec.ReadValue()
		} else {
			_, err = dec.ReadToken()
		}
		if err != nil {
			return replaced.String() + text[done:], errors.Is(err, io.EOF)
		} else if value == nil {
			continue
		}
		end := int(dec.InputOffset())
		start := end - len(value)
		if changed := replace(text[start:end]); changed != text[start:end] {
			replaced.WriteString(text[done:start] + changed)
			done = end
		}
	}
}
