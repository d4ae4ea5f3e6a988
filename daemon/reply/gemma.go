package reply

import (
	"fmt"
	"slices"
	"strings"

	"github.com/llmd/llmd/engine/constrain"
)

// Gemma 4 writes arguments like JSON, but with bare keys, and strings that need no escapes.
const (
	gemmaOpen, gemmaClose = "<|tool_call>", "<tool_call|>"
	gemmaCall             = "call:"
	gemmaQuote            = `<|"|>`
	// gemmaResults ends the model's turn after its calls.
	gemmaResults = "<|tool_response>"

	// maxNesting bounds the arguments. Deeper ones reach the client cut off.
	maxNesting = 200
)

func (p *Parser) gemmaCall() bool {
	if !p.accept(gemmaOpen) || !p.acceptAfterSpace(gemmaCall) {
		return false
	}
	name := p.name()
	if p.space(); name == "" || !p.sees("{") {
		return false
	}
	p.begin(name)
	p.gemmaValue(0)
	p.skip(gemmaClose)
	p.yielded = !p.full() && p.acceptAfterSpace(gemmaResults)
	return true
}

// gemmaValue writes a value as JSON, and reports whether it was whole. It takes JSON too.
func (p *Parser) gemmaValue(depth int) bool {
	write := func(text string) { p.emit(Arguments, text) }
	items := func(open, end string, item func() bool) bool {
		write(open)
		for separator := ""; !p.acceptAfterSpace(end); separator = ", " {
			if p.space(); p.atEnd() || p.sees(gemmaClose) {
				return false
			}
			if write(separator); !item() {
				return false
			}
			p.acceptAfterSpace(",")
		}
		write(end)
		return true
	}
	switch p.space(); {
	case depth > maxNesting:
		return false
	case p.accept("{"):
		return items("{", "}", func() bool { return p.gemmaKey(write) && p.gemmaValue(depth+1) })
	case p.accept("["):
		return items("[", "]", func() bool { return p.gemmaValue(depth + 1) })
	case p.sees(gemmaQuote) || p.sees(`"`):
		return p.gemmaString(write)
	}
	word := strings.TrimSpace(p.span(func(b byte) bool { return strings.IndexByte(",]}<", b) < 0 }))
	if word != "" {
		write(typed(word, ""))
	}
	return word != ""
}

func (p *Parser) gemmaKey(write func(string)) bool {
	if p.sees(gemmaQuote) || p.sees(`"`) {
		p.gemmaString(write)
	} else {
		write(Quote(strings.TrimSpace(p.span(func(b byte) bool { return strings.IndexByte(":{}<", b) < 0 }))))
	}
	write(": ")
	return p.acceptAfterSpace(":")
}

func (p *Parser) gemmaString(write func(string)) bool {
	if write(`"`); p.accept(`"`) {
		p.copyString(write)
		return true
	}
	for p.accept(gemmaQuote); !p.atEnd(); write(escape(p.character())) {
		if p.accept(gemmaQuote) {
			write(`"`)
			return true
		}
	}
	return false
}

func gemmaCallOf(tool Tool) constrain.Expr {
	text := constrain.Without(gemmaClose)
	arguments := constrain.Seq(constrain.Literal("{"), text, constrain.Repeat(constrain.Seq(constrain.Special(gemmaQuote), text), 0, constrain.Unbounded), constrain.Literal("}"))
	if tool.Held {
		arguments = gemmaValueOf(tool, parseSchema(tool.Schema), "")
	}
	return constrain.Seq(constrain.Marker(gemmaOpen), constrain.Literal(gemmaCall+tool.Name), arguments, constrain.Marker(gemmaClose))
}

// gemmaValueOf holds plain strings, lists and objects to Gemma's own spelling, and all else to JSON.
func gemmaValueOf(tool Tool, schema *schemaNode, path string) constrain.Expr {
	const deepest = 8
	if schema.bare() {
		return constrain.Seq(constrain.Marker(gemmaQuote), schema.bareText(gemmaQuote), constrain.Marker(gemmaQuote))
	}
	names, plain := schema.plainProperties()
	switch kinds := schema.kinds(0); {
	case strings.Count(path, "/") > deepest:
	case kinds == "[" && schema.hasOnly("type", "items") && schema.member("items").bare():
		item := gemmaValueOf(tool, schema.member("items"), path+"/items")
		items := constrain.Seq(item, constrain.Repeat(constrain.Seq(constrain.Literal(","), item), 0, constrain.Unbounded))
		return constrain.Seq(constrain.Literal("["), constrain.Optional(items), constrain.Literal("]"))
	case kinds == "{" && plain && (path == "" || len(names) > 0):
		// The template shows the parameters sorted, and so the model writes them.
		slices.SortStableFunc(names, func(a, b string) int { return strings.Compare(strings.ToLower(a), strings.ToLower(b)) })
		required, mayBeEmpty := schema.texts("required"), true
		some := constrain.Alt() // one or more of the members so far
		for _, name := range names {
			member := constrain.Seq(constrain.Literal(name+":"), gemmaValueOf(tool, schema.property(name), fmt.Sprintf("%s/properties/%s", path, name)))
			later := constrain.Seq(constrain.Literal(","), member)
			if !slices.Contains(required, name) {
				later = constrain.Optional(later)
			}
			if some = constrain.Seq(some, later); mayBeEmpty {
				some = constrain.Alt(some, member)
			}
			mayBeEmpty = mayBeEmpty && !slices.Contains(required, name)
		}
		if mayBeEmpty {
			some = constrain.Optional(some)
		}
		return constrain.Seq(constrain.Literal("{"), some, constrain.Literal("}"))
	}
	return jsonAt(tool, path)
}
