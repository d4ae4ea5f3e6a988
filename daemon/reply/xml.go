package reply

import (
	"encoding/json"
	"encoding/json/jsontext"
	"strings"
)

// xmlCall reads <function=f>...</function>, and writes its parameters as JSON.
func (p *Parser) xmlCall(marked bool) bool {
	if !p.acceptAfterSpace(functionOpen) {
		return false
	}
	tool, offered := p.tool(p.name())
	if tool.Name == "" || !marked && (!offered || tool.Held) || !p.accept(">") {
		return false
	}
	p.begin(tool.Name)
	if p.try(func() bool { p.space(); return p.sees("{") }) {
		p.streamArguments()
		return p.skip(functionClose)
	}
	p.emit(Arguments, "{")
	schema := parseSchema(tool.Schema)
	for separator := ""; ; separator = ", " {
		var key string
		if !p.try(func() bool { key = p.parameterName(); return key != "" }) {
			break
		}
		p.emit(Arguments, separator+Quote(key)+": ")
		if !p.parameter(schema.property(key), tool.Held) {
			return true
		}
	}
	if p.acceptAfterSpace(functionClose) || p.acceptAfterSpace(callClose) {
		p.emit(Arguments, "}")
	}
	return true
}

func inParameterName(b byte) bool { return b != '>' && b != '\n' }

func (p *Parser) parameterName() string {
	if !p.acceptAfterSpace(paramOpen) {
		return ""
	}
	if name := p.shortSpan(inParameterName); p.accept(">") {
		return name
	}
	return ""
}

// parameter reads a value, and reports whether it was closed. Nothing in the
// text tells 7 from "7", so the schema does.
func (p *Parser) parameter(schema *schemaNode, held bool) bool {
	kinds, quoted := schema.kinds(0), held && !schema.bare()
	if kinds == `"` && !quoted {
		p.emit(Arguments, `"`)
		closed := p.copyParameter(func(text string) { p.emit(Arguments, escape(text)) })
		if closed {
			p.emit(Arguments, `"`)
		}
		return closed
	}
	var text strings.Builder
	if quoted {
		p.space()
		text.WriteString(p.value())
	}
	closed := p.copyParameter(func(part string) { text.WriteString(part) })
	if closed && quoted {
		p.emit(Arguments, text.String())
	} else if closed {
		p.emit(Arguments, typed(text.String(), kinds))
	}
	return closed
}

// copyParameter leaves out one line break at each end. A value may hold the
// closing tag, which counts only before the next tag.
func (p *Parser) copyParameter(to func(string)) (closed bool) {
	closes := func() bool {
		if p.accept("\n"); !p.accept(paramClose) {
			return false
		}
		p.space()
		return p.atEnd() || p.sees(paramOpen) || p.sees(functionClose) || p.sees(callClose)
	}
	for p.accept("\n"); !p.atEnd(); to(p.character()) {
		if p.try(closes) {
			return true
		}
	}
	return false
}

// Templates print earlier calls' values as Python does, and models follow suit.
var pythonWords = map[string]string{"True": "true", "False": "false", "None": "null"}

// typed returns a value as JSON: as a string, unless it spells one of the other kinds.
func typed(text, kinds string) string {
	value := strings.TrimSpace(text)
	if word, ok := pythonWords[value]; ok {
		value = word
	}
	kind := jsontext.Value(value).Kind()
	if !json.Valid([]byte(value)) || kind == '"' || strings.Contains(kinds, `"`) && !strings.ContainsRune(kinds, rune(kind)) {
		return Quote(text)
	}
	return value
}
