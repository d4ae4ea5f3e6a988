package reply

import (
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"regexp"
	"slices"

	"github.com/llmd/llmd/engine/constrain"
)

// AfterThinking lets the model think before it writes what answer describes.
func (o *Options) AfterThinking(answer constrain.Expr) constrain.Expr {
	if o.Tags == HarmonyTags {
		return constrain.Seq(harmonyAside(harmonyThoughts), answer)
	}
	thoughts := constrain.Seq(constrain.Without(o.Tags.Close), constrain.Marker(o.Tags.Close), constrain.Regex(`\n{0,2}`))
	if !o.Thinking {
		thoughts = constrain.Optional(constrain.Seq(constrain.Marker(o.Tags.Open), constrain.Literal(o.Tags.Channel), thoughts))
	}
	return constrain.Seq(thoughts, answer)
}

// Answer describes a reply, less its thinking, whose text is what text describes.
func (o *Options) Answer(text constrain.Expr) constrain.Expr {
	if o.Tags != HarmonyTags || o.Continues {
		return text
	}
	return harmonyMessage("final", text, true)
}

// Prose describes the texts that have no call in them.
func (o *Options) Prose() constrain.Expr {
	switch o.Syntax {
	case Hermes, QwenXML:
		return constrain.Without(callOpen)
	case Gemma:
		return constrain.Without(gemmaOpen)
	case Harmony:
		return o.Answer(constrain.Without(harmonyEnd))
	case Llama:
		return constrain.Regex(`\s*([^{\s][\s\S]*)?`)
	}
	return constrain.Without(mistralCalls)
}

// ProseOrCalls describes a reply in which the model is free to call tools.
func (o *Options) ProseOrCalls() constrain.Expr {
	switch o.Syntax {
	case Llama:
		return constrain.Alt(o.Prose(), o.Calls())
	case Harmony:
		return constrain.Alt(o.Prose(), constrain.Seq(harmonyAside("commentary"), o.Calls()))
	}
	return constrain.Seq(o.Prose(), constrain.Optional(o.Calls()))
}

// Calls describes one call or more, spaced as the templates space them.
func (o *Options) Calls() constrain.Expr {
	each := make([]constrain.Expr, len(o.Tools))
	for i, tool := range o.Tools {
		each[i] = o.callOf(tool)
	}
	call := constrain.Alt(each...)
	several := func(separator string) constrain.Expr {
		if o.SingleCall {
			return call
		}
		return constrain.Seq(call, constrain.Repeat(constrain.Seq(constrain.Literal(separator), call), 0, constrain.Unbounded))
	}
	switch o.Syntax {
	case Hermes, QwenXML:
		return several("\n")
	case Harmony:
		if o.Continues {
			return constrain.Seq(constrain.Marker(harmonyEnd), call)
		}
		return call
	case Llama:
		return constrain.Seq(constrain.Optional(constrain.Marker(pythonTag)), several("; "))
	case MistralList:
		return constrain.Seq(constrain.Marker(mistralCalls), constrain.Regex(` ?\[`), several(", "), constrain.Literal("]"))
	}
	return several("")
}

func (o *Options) callOf(tool Tool) constrain.Expr {
	arguments := constrain.JSONObject()
	if tool.Held {
		arguments = constrain.JSON(tool.Schema)
	}
	object := func(key string) constrain.Expr {
		return constrain.Seq(constrain.Literal(fmt.Sprintf(`{"name": "%s", "%s": `, tool.Name, key)), arguments, constrain.Literal("}"))
	}
	tagged := func(body ...constrain.Expr) constrain.Expr {
		line := constrain.Literal("\n")
		return constrain.Seq(constrain.Marker(callOpen), line, constrain.Seq(body...), line, constrain.Marker(callClose))
	}
	name := constrain.Seq(constrain.Marker(mistralCalls), constrain.Literal(tool.Name))
	switch o.Syntax {
	case Hermes:
		return tagged(object("arguments"))
	case QwenXML:
		return tagged(constrain.Literal(functionOpen+tool.Name+">\n"), xmlParameters(tool), constrain.Literal(functionClose))
	case Gemma:
		return gemmaCallOf(tool)
	case Harmony:
		return harmonyMessage("commentary to="+harmonyTools+tool.Name, arguments, true)
	case Llama:
		return object("parameters")
	case MistralList:
		return object("arguments")
	case MistralID:
		name = constrain.Seq(name, constrain.Optional(constrain.Seq(constrain.Marker(mistralID), constrain.Regex(`[a-zA-Z0-9]{9}`))))
	}
	return constrain.Seq(name, constrain.Marker(mistralArgs), arguments)
}

func xmlParameter(name, value constrain.Expr) constrain.Expr {
	return constrain.Seq(constrain.Literal(paramOpen), name, constrain.Literal(">\n"), value, constrain.Literal("\n"+paramClose+"\n"))
}

var (
	localRef = regexp.MustCompile(`("\$ref"\s*:\s*"#)`)
	// plainName needs no escape in a tag, or in a reference.
	plainName = regexp.MustCompile(`^[\w.-]{1,128}$`)
)

// xmlParameters holds each parameter to its own schema. Where the schema says
// more than a list of parameters can, the model writes a JSON object in their place.
func xmlParameters(tool Tool) constrain.Expr {
	if !tool.Held {
		return constrain.Repeat(xmlParameter(constrain.Regex(`[\w.-]{1,128}`), constrain.Without(paramClose)), 0, constrain.Unbounded)
	}
	root := parseSchema(tool.Schema)
	names, plain := root.plainProperties()
	if !plain {
		return constrain.Seq(constrain.JSON(tool.Schema), constrain.Literal("\n"))
	}
	required, parameters := root.texts("required"), []constrain.Expr{constrain.Literal("")}
	for _, name := range names {
		value := jsonAt(tool, "/properties/"+name)
		if schema := root.property(name); schema.bare() {
			value = schema.bareText(paramClose)
		}
		parameter := xmlParameter(constrain.Literal(name), value)
		if !slices.Contains(required, name) {
			parameter = constrain.Optional(parameter)
		}
		parameters = append(parameters, parameter)
	}
	return constrain.Seq(parameters...)
}

// jsonAt describes the JSON values of the part of a tool's schema that a pointer names.
func jsonAt(tool Tool, pointer string) constrain.Expr {
	nested := localRef.ReplaceAllString(tool.Schema, "$1/$$defs/tool")
	return constrain.JSON(fmt.Sprintf(`{"$ref": "#/$defs/tool%s", "$defs": {"tool": %s}}`, pointer, nested))
}

// bareText describes a string that is [schemaNode.bare], and that end follows.
func (n *schemaNode) bareText(end string) constrain.Expr {
	if n.members["enum"] != nil {
		return constrain.Choice(n.texts("enum")...)
	}
	return constrain.Without(end)
}

// plainProperties lists an object's properties, and reports whether that list is all that its schema says.
func (n *schemaNode) plainProperties() ([]string, bool) {
	names := memberNames(n.members["properties"])
	return names, n.hasOnly("type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema") &&
		!slices.ContainsFunc(names, func(name string) bool { return !plainName.MatchString(name) }) &&
		!slices.ContainsFunc(n.texts("required"), func(name string) bool { return !slices.Contains(names, name) })
}

// memberNames lists an object's keys in order.
func memberNames(object []byte) (names []string) {
	d := jsontext.NewDecoder(bytes.NewReader(object))
	if first, _ := d.ReadToken(); first.Kind() != '{' {
		return nil
	}
	for d.PeekKind() == '"' {
		name, err := d.ReadToken()
		if err != nil {
			break
		}
		if names = append(names, name.String()); d.SkipValue() != nil {
			break
		}
	}
	return names
}
