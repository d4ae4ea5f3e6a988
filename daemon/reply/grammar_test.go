package reply

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"

	"github.com/llmd/llmd/engine/constrain"
)

var heldTools = []Tool{
	{"now", `{"type": "object", "properties": {}}`, true},
	{"edit", `{"type": "object", "additionalProperties": false, "required": ["text", "mode", "id", "at"],
		"$defs": {"Point": {"type": "object", "properties": {"x": {"type": "integer", "minimum": 1, "maximum": 9}}, "required": ["x"]}},
		"properties": {"text": {"type": "string"}, "mode": {"enum": ["7", "a b"]}, "id": {"type": "string", "pattern": "^[0-9]{2}$"},
			"note": {"type": ["string", "null"]}, "force": {"type": "boolean"}, "at": {"type": "array", "maxItems": 2, "items": {"$ref": "#/$defs/Point"}}}}`, true},
	{"nest", `{"type": "object", "properties": {"b": {"type": "array", "items": {"type": "string"}}, "A": {"type": "object", "required": ["y"],
		"properties": {"x": {"type": "number"}, "y": {"type": "string"}, "z": {"type": "boolean"}}}}}`, true},
	{"either", `{"anyOf": [{"type": "object", "properties": {"a b": {"const": 1}}, "required": ["a b"]}, {"type": "object", "properties": {"c": {"type": "null"}}, "required": ["c"]}]}`, true},
}

func validator(t *testing.T, schema string) *jsonschema.Schema {
	compiler := jsonschema.NewCompiler()
	document, _ := jsonschema.UnmarshalJSON(strings.NewReader(schema))
	if err := compiler.AddResource("urn:tool", document); err != nil {
		t.Fatal(err)
	}
	return compiler.MustCompile("urn:tool")
}

// A babbler writes at random whatever a grammar lets it. Its markers are special
// tokens, and it favours the pieces that end things.
type babbler struct {
	*testing.T
	*rand.Rand
	pieces   []string
	favoured int
	language *constrain.Language
	words    *constrain.Vocabulary
}

func newBabbler(t *testing.T, o *Options, e constrain.Expr) *babbler {
	markers := o.Markers()
	b := &babbler{T: t, Rand: rand.New(rand.NewPCG(1, 2)), pieces: slices.Concat(markers, []string{`"`, "}", "]", "\n" + paramClose + "\n", functionClose, "<function=edit>"})}
	b.favoured = len(b.pieces)
	for c := range rune(128) {
		b.pieces = append(b.pieces, string(c))
	}
	var tokens [][]byte
	var special []int32
	for id, piece := range b.pieces {
		if tokens = append(tokens, []byte(piece)); id < len(markers) {
			special = append(special, int32(id))
		}
	}
	grammar, err := constrain.Compile(e, func(name string) (int32, bool) {
		return int32(slices.Index(markers, name)), slices.Contains(markers, name)
	})
	if b.words = constrain.NewVocabulary(tokens, special); err == nil {
		b.language, err = constrain.NewLanguage(grammar, b.words)
	}
	b.check(err)
	return b
}

func (b *babbler) check(err error) {
	if err != nil {
		b.Fatal(err)
	}
}

func (b *babbler) babble() (text string) {
	matcher, err := b.language.Start(false)
	b.check(err)
	for mask := b.words.NewMask(); !matcher.MustEnd() && (!matcher.MayEnd() || b.IntN(4) > 0); {
		b.check(matcher.Allowed(mask))
		var bag []int
		for id := range b.pieces {
			if mask.Has(int32(id)) && id < b.favoured {
				bag = append(bag, slices.Repeat([]int{id}, 10)...)
			} else if mask.Has(int32(id)) {
				bag = append(bag, id)
			}
		}
		id := bag[b.IntN(len(bag))]
		b.check(matcher.Accept(int32(id)))
		text += b.pieces[id]
	}
	return text
}

func TestWhatAGrammarAllowsIsReadAsValidCalls(t *testing.T) {
	schemas := map[string]*jsonschema.Schema{}
	for _, tool := range heldTools {
		schemas[tool.Name] = validator(t, tool.Schema)
	}
	for syntax := Hermes; syntax <= Harmony; syntax++ {
		o := Options{Syntax: syntax, Tools: heldTools, Tags: tagsOf(syntax), Thinking: syntax%2 == 0 && syntax != Harmony}
		for _, forced := range []bool{true, false} {
			answer := o.ProseOrCalls()
			if forced {
				answer = o.Calls()
			}
			b, calls := newBabbler(t, &o, o.AfterThinking(answer)), 0
			for range 40 {
				text, before := b.babble(), calls
				events := parse(o, text)
				for i, e := range events {
					if e.Kind == Call {
						calls++
						arguments, err := jsonschema.UnmarshalJSON(strings.NewReader(events[i+1].Text))
						if err != nil || schemas[e.Text].Validate(arguments) != nil {
							t.Fatalf("%q became %v", text, events)
						}
					}
					if forced && e.Kind == Text {
						t.Fatalf("%q became %v", text, events)
					}
				}
				if forced && calls == before {
					t.Fatalf("%q has no call", text)
				}
			}
			if calls == 0 {
				t.Errorf("syntax %d: no call was tried", syntax)
			}
		}
	}
}
