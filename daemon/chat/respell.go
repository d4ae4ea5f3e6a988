package chat

import (
	"encoding/json/jsontext"
	"errors"
	"io"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/llmd/llmd/daemon/reply"
)

// notANumber stands for Python's NaN while a text is parsed. No writer spells a zero so.
const notANumber = "-0.0E-0000404"

var (
	stringOrNonFinite = regexp.MustCompile(`(?s)"(?:\\.|[^\\"])*"|NaN|-?Infinity`)
	nonFinite         = map[string]string{"NaN": notANumber, "Infinity": "1e999", "-Infinity": "-1e999"}
)

// respell returns a JSON text as Python's json module reads and writes it, with ensure_ascii off.
func respell(text string) (_ string, ok bool) {
	if strings.Contains(text, "NaN") || strings.Contains(text, "Infinity") {
		text = stringOrNonFinite.ReplaceAllStringFunc(text, func(match string) string {
			if number, ok := nonFinite[match]; ok {
				return " " + number + " "
			}
			return match
		})
	}
	dec := jsontext.NewDecoder(strings.NewReader(text), jsontext.AllowDuplicateNames(true))
	value, ok := respellValue(dec)
	_, err := dec.ReadToken()
	return value, ok && errors.Is(err, io.EOF)
}

// jsonOrString is how Mistral's format holds arguments and results, which need not be JSON.
func jsonOrString(text string) string {
	if text == "" {
		return "{}"
	} else if value, ok := respell(text); ok {
		return value
	}
	return reply.Quote(text)
}

func respellValue(dec *jsontext.Decoder) (_ string, ok bool) {
	token, err := dec.ReadToken()
	if err != nil || dec.StackDepth() > maxDepth {
		return "", false
	}
	switch token.Kind() {
	case '"':
		return reply.Quote(token.String()), true
	case '0':
		return respellNumber(token.String()), true
	case '[':
		return respellItems(dec)
	case '{':
		return respellMembers(dec)
	}
	return token.String(), true
}

func respellItems(dec *jsontext.Decoder) (_ string, ok bool) {
	var list strings.Builder
	for separator := ""; dec.PeekKind() != ']'; separator = ", " {
		item, ok := respellValue(dec)
		if !ok {
			return "", false
		}
		list.WriteString(separator + item)
	}
	_, err := dec.ReadToken()
	return "[" + list.String() + "]", err == nil
}

// respellMembers gives a repeated key its first place and its last value.
func respellMembers(dec *jsontext.Decoder) (_ string, ok bool) {
	var members []string
	places := map[string]int{}
	for dec.PeekKind() != '}' {
		key, keyOK := respellValue(dec)
		value, valueOK := respellValue(dec)
		if !keyOK || !valueOK {
			return "", false
		}
		if _, seen := places[key]; !seen {
			places[key], members = len(members), append(members, "")
		}
		members[places[key]] = key + ": " + value
	}
	_, err := dec.ReadToken()
	return "{" + strings.Join(members, ", ") + "}", err == nil
}

func respellNumber(text string) string {
	f, _ := strconv.ParseFloat(text, 64) // out of range is infinite, as in Python
	switch size := math.Abs(f); {
	case text == "-0":
		return "0"
	case !strings.ContainsAny(text, ".eE"):
		return text
	case text == notANumber:
		return "NaN"
	case math.IsInf(f, 1):
		return "Infinity"
	case math.IsInf(f, -1):
		return "-Infinity"
	case size >= 1e16 || size < 1e-4 && size > 0:
		return strconv.FormatFloat(f, 'e', -1, 64)
	case f == math.Trunc(f):
		return strconv.FormatFloat(f, 'f', 1, 64)
	}
	return strconv.FormatFloat(f, 'f', -1, 64)
}
