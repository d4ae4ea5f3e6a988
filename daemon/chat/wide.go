package chat

import (
	"errors"
	"math/rand/v2"
	"strconv"
	"strings"
)

// standIns maps the digits of integers beyond int64, which the Jinja library cannot hold, to those
// of random ones that it can. So a template still sees a number, and may print it in any way.
type standIns map[string]string

// narrow puts stand-ins into all of a request's JSON.
func (s standIns) narrow(r *Request) {
	r.Tools, r.Kwargs = []byte(s.narrowJSON(string(r.Tools))), []byte(s.narrowJSON(string(r.Kwargs)))
	for i, m := range r.Messages {
		r.Messages[i].Fields = []byte(s.narrowJSON(string(m.Fields)))
		for j, call := range m.ToolCalls {
			m.ToolCalls[j].Arguments = s.narrowJSON(call.Arguments)
		}
	}
}

func (s standIns) narrowJSON(text string) string {
	narrowed, _ := replaceInJSON(text, '0', s.standIn)
	return narrowed
}

func (s standIns) standIn(number string) string {
	if !isWide(number) {
		return number
	}
	digits := strings.TrimPrefix(number, "-")
	if s[digits] == "" {
		s[digits] = strconv.FormatInt(1e18+rand.Int64N(8e18), 10) // 19 digits, which no text holds by chance
	}
	return strings.TrimSuffix(number, digits) + s[digits]
}

func isWide(number string) bool {
	_, err := strconv.ParseInt(number, 10, 64)
	return errors.Is(err, strconv.ErrRange) && !strings.ContainsAny(number, ".eE")
}

// widen puts the true digits back into what a template wrote.
func (s standIns) widen(text string) string {
	var pairs []string
	for digits, standIn := range s {
		pairs = append(pairs, standIn, digits)
	}
	return strings.NewReplacer(pairs...).Replace(text)
}
