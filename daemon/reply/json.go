package reply

import (
	"encoding/json"
	"encoding/json/jsontext"
	"strings"
)

// jsonCall reads {"name": "f", "arguments": {}}. Arguments that follow the name
// go out as they come; any others wait for the end of the object.
func (p *Parser) jsonCall(marked bool) bool {
	if !p.acceptAfterSpace("{") {
		return false
	}
	name, arguments := "", "{}"
	for more := true; more; more = p.acceptAfterSpace(",") {
		key, ok := p.key()
		isArguments := key == "arguments" || key == "parameters"
		switch {
		case !ok:
			return false
		case isArguments && name != "" && p.sees("{"):
			p.begin(name)
			p.streamArguments()
			p.skipMembers()
			return true
		case isArguments:
			if arguments, ok = asObject(p.value()); !ok {
				return false
			}
		case key == "name":
			name = unquote(p.value())
			if _, offered := p.tool(name); !ValidName(name) || !offered && !marked {
				return false
			}
		case key != "type" && key != "id" || p.value() == "":
			return false
		}
	}
	if name == "" || !p.acceptAfterSpace("}") {
		return false
	}
	p.begin(name)
	p.emit(Arguments, arguments)
	return true
}

// key reads a member up to its value.
func (p *Parser) key() (string, bool) {
	if !p.acceptAfterSpace(`"`) {
		return "", false
	}
	key := p.name()
	if !p.accept(`"`) || !p.acceptAfterSpace(":") {
		return "", false
	}
	p.space()
	return key, true
}

// skipMembers reads to the end of a call, such as Mistral's id.
func (p *Parser) skipMembers() {
	for !p.full() && p.try(func() bool {
		if !p.acceptAfterSpace(",") {
			return false
		}
		_, ok := p.key()
		return ok && p.value() != ""
	}) {
	}
	p.skip("}")
}

func (p *Parser) streamArguments() {
	p.copyValue(func(text string) { p.emit(Arguments, text) })
}

// value returns "" unless it finds valid JSON.
func (p *Parser) value() string {
	var text strings.Builder
	if p.sees("{") || p.sees("[") || p.sees(`"`) {
		p.copyValue(func(part string) { text.WriteString(part) })
	} else {
		text.WriteString(p.span(func(b byte) bool { return inName(b) && b != ',' }))
	}
	if !json.Valid([]byte(text.String())) {
		return ""
	}
	return text.String()
}

// copyValue passes on a string, an array or an object. It mends what can have
// only one meaning: a raw line break in a string, or a backslash that escapes
// nothing. Missing brackets stay missing, so that no tool runs on half its input.
func (p *Parser) copyValue(to func(string)) {
	for depth := 0; !p.atEnd() && !p.sees("<") && !p.sees(mistralCalls); {
		c := p.character()
		to(c)
		switch c {
		case `"`:
			p.copyString(to)
		case "{", "[":
			depth++
		case "}", "]":
			depth--
		}
		if depth == 0 {
			return
		}
	}
}

func (p *Parser) copyString(to func(string)) {
	for !p.atEnd() {
		switch c := p.character(); {
		case c == `"`:
			to(c)
			return
		case c != `\` || p.atEnd():
			to(escape(c))
		case p.accept("'"):
			to("'")
		case strings.IndexByte(`"\/bfnrtu`, p.buffer[p.at]) >= 0:
			to(c + p.character())
		default:
			to(escape(c))
		}
	}
}

// asObject also takes null, and an object that was put in a string.
func asObject(value string) (string, bool) {
	if value == "null" {
		return "{}", true
	} else if strings.HasPrefix(value, `"`) {
		value = strings.TrimSpace(unquote(value))
	}
	return value, strings.HasPrefix(value, "{") && json.Valid([]byte(value))
}

// unquote returns "" for all but a JSON string.
func unquote(value string) string {
	text, err := jsontext.AppendUnquote(nil, value)
	if err != nil {
		return ""
	}
	return string(text)
}

// Quote returns text as a JSON string.
func Quote(text string) string {
	quoted, _ := jsontext.AppendQuote(nil, text) // it replaces what is not UTF-8
	return string(quoted)
}

// escape is Quote without the quotation marks.
func escape(text string) string {
	quoted := Quote(text)
	return quoted[1 : len(quoted)-1]
}
