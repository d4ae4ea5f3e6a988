package responses

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"slices"
	"strings"

	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/httpfront/agent"
	"github.com/llmd/llmd/daemon/pipeline"
	"github.com/llmd/llmd/daemon/reply"
)

// Templates know only functions. So a custom tool becomes a function of one
// string, and the tools of a namespace take its name before their own.
type tool struct {
	Type        string    `json:"type"`
	Name        string    `json:"name"`
	Description string    `json:"description"`
	Parameters  agent.Raw `json:"parameters,omitzero"`
	Strict      bool      `json:"strict,omitzero"`
	Deferred    bool      `json:"defer_loading,omitzero"`
	Format      struct {
		Type       string `json:"type"`
		Syntax     string `json:"syntax,omitzero"`
		Definition string `json:"definition,omitzero"`
	} `json:"format,omitzero"`
	Tools []tool `json:"tools,omitzero"`
}

// origin is a tool as the client knows it.
type origin struct {
	namespace, name string
	custom          bool
}

func (o origin) flat() string {
	if o.namespace == "" || o.namespace == "functions" { // which is the default
		return o.name
	}
	return strings.TrimSuffix(o.namespace, "__") + "__" + o.name
}

// A toolbox finds a tool by the name that the model knows.
type toolbox map[string]origin

func (t *tool) hosted() bool {
	return t.Type != "function" && t.Type != "custom" && t.Type != "namespace"
}

func (r *request) tools(d *agent.Draft) error {
	r.offered = toolbox{}
	return r.offer(d, r.Tools, "tools", nil)
}

func (r *request) offer(d *agent.Draft, tools []tool, field string, namespace *tool) error {
	for i, t := range tools {
		at := fmt.Sprintf("%s[%d]", field, i)
		var err error
		switch {
		case t.Type == "":
			err = agent.Missing(at + ".type")
		case t.hosted():
			d.Skip("tools:" + t.Type)
		case t.Name == "":
			err = agent.Missing(at + ".name")
		case t.Type != "namespace":
			err = r.offerOne(d, t, at, namespace)
		case namespace == nil:
			err = r.offer(d, t.Tools, at+".tools", &t)
		default:
			err = fault.InvalidArgument.In(at, "%s is a namespace in a namespace; put it beside the other", at)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *request) offerOne(d *agent.Draft, t tool, field string, namespace *tool) error {
	o := origin{name: t.Name, custom: t.Type == "custom"}
	if namespace != nil { // its description is shown once, with its first tool
		o.namespace, t.Description, namespace.Description = namespace.Name, strings.TrimSpace(namespace.Description+"\n\n"+t.Description), ""
	}
	function := pipeline.Tool{Name: o.flat(), Description: t.Description, Parameters: string(t.Parameters), Strict: t.Strict}
	if o.custom {
		t.asFunction(d, &function)
	}
	d.SkipIf(t.Deferred, "defer_loading")
	if other, taken := r.offered[function.Name]; !taken {
		r.offered[function.Name], d.Chat.Tools = o, append(d.Chat.Tools, function)
	} else if other != o || strings.HasPrefix(field, "tools") { // a conversation may bring a tool again
		return fault.InvalidArgument.In(field+".name", "%s.name makes a second tool called %.80q; give each its own name", field, function.Name)
	}
	return nil
}

// asFunction holds the input to a regular expression. Any other grammar is only shown to the model.
func (t *tool) asFunction(d *agent.Draft, f *pipeline.Tool) {
	pattern := ""
	if t.Format.Syntax == "regex" {
		pattern, f.Strict = `, "pattern": `+reply.Quote("^(?:"+t.Format.Definition+")$"), true
	} else if t.Format.Definition != "" {
		f.Description += "\n\nThe input must follow this grammar:\n" + t.Format.Definition
		d.Skip("tools.format:" + t.Format.Syntax)
	}
	f.Parameters = `{"type": "object", "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."` +
		pattern + `}}, "required": ["input"], "additionalProperties": false}`
}

func customArguments(input string) string { return `{"input": ` + reply.Quote(input) + "}" }

// customInput takes the one string of the arguments, whatever the model called it.
// Other arguments go to the tool as they are, and its complaint to the model.
func customInput(arguments string) string {
	var members map[string]string
	if json.Unmarshal([]byte(arguments), &members, jsontext.AllowInvalidUTF8(true)) == nil && len(members) == 1 {
		for _, input := range members {
			return input
		}
	}
	return arguments
}

// toolChoice has a Mode alone, a tool, or a Mode among some of the tools.
type toolChoice struct {
	Type      string       `json:"type"`
	Mode      string       `json:"mode,omitzero"`
	Name      string       `json:"name,omitzero"`
	Namespace string       `json:"namespace,omitzero"`
	Tools     []toolChoice `json:"tools,omitzero"`
}

func (t *toolChoice) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	if d.PeekKind() == '"' {
		return json.UnmarshalDecode(d, &t.Mode)
	}
	type plain toolChoice
	return json.UnmarshalDecode(d, (*plain)(t))
}

// echo is the choice as a response shows it.
func (t *toolChoice) echo() any {
	if t.Type == "" {
		return cmp.Or(t.Mode, "auto")
	}
	return t
}

func (t *toolChoice) flat() string { return origin{namespace: t.Namespace, name: t.Name}.flat() }

var toolModes = map[string]pipeline.ToolMode{"": pipeline.ToolAuto, "auto": pipeline.ToolAuto, "none": pipeline.ToolNone, "required": pipeline.ToolRequired}

func (r *request) toolChoice(d *agent.Draft) error {
	asked := &r.ToolChoice
	mode, known := toolModes[asked.Mode]
	switch {
	case asked.Type == "function" || asked.Type == "custom":
		d.Chat.ToolChoice = pipeline.ToolChoice{Mode: pipeline.ToolNamed, Name: asked.flat()}
	case known && asked.Type == "" && asked.Name == "":
		d.Chat.ToolChoice.Mode = mode
	case known && asked.Type == "allowed_tools":
		d.Chat.ToolChoice.Mode = mode
		return r.allowOnly(d, asked.Tools)
	default:
		return fault.InvalidArgument.In("tool_choice", `tool_choice must be "auto", "none", "required", or an object of the type function, custom or allowed_tools`)
	}
	return nil
}

func (r *request) allowOnly(d *agent.Draft, choices []toolChoice) error {
	tools, namespaces := map[string]bool{}, map[string]bool{}
	for _, c := range choices {
		if _, offered := r.offered[c.flat()]; c.Type == "namespace" && c.Name != "" {
			namespaces[c.Name] = true
		} else if tools[c.flat()] = true; !offered && (c.Type == "function" || c.Type == "custom") {
			return fault.InvalidArgument.In("tool_choice", "tool_choice allows %.80q, which is not among the tools", c.Name)
		}
	}
	d.Chat.Tools = slices.DeleteFunc(d.Chat.Tools, func(t pipeline.Tool) bool { return !tools[t.Name] && !namespaces[r.offered[t.Name].namespace] })
	return nil
}
