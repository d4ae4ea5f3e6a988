package pipeline

import (
	"bytes"
	"cmp"
	"encoding/json"
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"strings"

	"github.com/llmd/llmd/daemon/chat"
	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/reply"
	"github.com/llmd/llmd/engine/constrain"
)

// Tool is a function that the model may call.
type Tool struct {
	Name, Description string
	// Parameters is empty, or the JSON Schema of an object, as the client wrote it.
	Parameters string
	// Strict holds the arguments to the schema even where no call is forced.
	Strict bool
}

// ToolChoice says whether the model must call a tool. The zero value lets it choose.
type ToolChoice struct {
	Mode ToolMode
	// Name is the tool of ToolNamed.
	Name string
}

// ToolMode is a kind of ToolChoice.
type ToolMode int

// The modes.
const (
	ToolAuto     ToolMode = iota
	ToolNone              // the model sees the tools, and calls none
	ToolRequired          // one call or more
	ToolNamed             // one call, of that tool
)

const noParameters = `{"type": "object", "properties": {}}`

// schema fills in that of a tool with no parameters.
func (t *Tool) schema() string {
	if t.Parameters == "" || jsontext.Value(t.Parameters).Kind() == 'n' || t.Parameters == "{}" {
		return noParameters
	}
	return t.Parameters
}

// heldSchema is what a forced or strict call is held to. Only an object can be read as arguments.
func (t *Tool) heldSchema() (string, error) {
	var members map[string]json.RawMessage
	schema := strings.TrimSpace(t.schema())
	_ = json.Unmarshal([]byte(schema), &members) // checkTools has seen that it is an object
	switch kind := members["type"]; {
	case len(members) == 0:
		return noParameters, nil
	case kind == nil:
		return `{"type": "object", ` + schema[1:], nil
	case !bytes.Contains(kind, []byte(`"object"`)):
		return "", fault.InvalidArgument.In("tools", `the parameters of the tool %q must have the type "object"`, t.Name)
	}
	return schema, nil
}

func (c *Chat) checkTools() error {
	var check checker
	check.count("tools", len(c.Tools), MaxTools)
	offered := map[string]bool{}
	for _, tool := range c.Tools {
		switch schema := jsontext.Value(tool.schema()); {
		case !reply.ValidName(tool.Name):
			check.fail(fault.InvalidArgument.In("tools", "a tool is named %.80q; a name has 1 to %d bytes, and no spaces, quotes or brackets", tool.Name, reply.MaxNameBytes))
		case offered[tool.Name]:
			check.fail(fault.InvalidArgument.In("tools", "two tools are named %q; give each its own name", tool.Name))
		case schema.Kind() != '{' || !json.Valid(schema):
			check.fail(fault.InvalidArgument.In("tools", "the parameters of the tool %q must be a JSON Schema, which is an object", tool.Name))
		}
		offered[tool.Name] = true
	}
	if choice := c.ToolChoice; choice.Mode == ToolNamed && !offered[choice.Name] {
		check.fail(fault.InvalidArgument.In("toolChoice", "toolChoice names %.80q, which is not among the tools", choice.Name))
	} else if choice.Mode == ToolRequired && len(c.Tools) == 0 {
		check.fail(fault.InvalidArgument.In("toolChoice", "toolChoice requires a call, and there are no tools"))
	}
	return check.err
}

// toolsJSON has the shape that templates were written for. A schema stays as it came,
// and one that is absent is filled in unless keepEmpty is set.
func (c *Chat) toolsJSON(keepEmpty bool) (list []byte) {
	separator := '['
	for _, tool := range c.Tools {
		description, _ := jsontext.AppendQuote(nil, tool.Description) // it replaces what is not UTF-8
		schema := tool.schema()
		if keepEmpty && schema != tool.Parameters {
			schema = "{}"
		}
		list = fmt.Appendf(list, `%c{"type": "function", "function": {"name": "%s", "description": %s, "parameters": %s}}`, separator, tool.Name, description, schema)
		separator = ','
	}
	if list == nil {
		return nil
	}
	return append(list, ']')
}

func (c *Chat) forcesCall() bool {
	return c.ToolChoice.Mode == ToolRequired || c.ToolChoice.Mode == ToolNamed
}

// askForCall shows the tools to a model whose template has no calls that we can read.
func (c *Chat) askForCall() Message {
	parts := []string{`Answer with a call of a function, as {"name": NAME, "parameters": OBJECT}. The functions are:`}
	for _, tool := range c.Tools {
		if c.ToolChoice.Mode != ToolNamed || tool.Name == c.ToolChoice.Name {
			parts = append(parts, "", tool.Name+": "+tool.Description, "The schema of its parameters: "+tool.schema())
		}
	}
	return Message{Role: "user", Parts: parts}
}

// expect says how to read the answer, or nil if all is text, and what the answer is held to.
func (c *Chat) expect(prompt chat.Prompt, asked Constraint) (*reply.Options, Constraint, error) {
	if !c.SplitReasoning && len(c.Tools) == 0 && asked.Grammar.IsZero() && prompt.Tags.Channel == "" {
		return nil, asked, nil
	}
	layout := &reply.Options{
		Syntax: prompt.Syntax, Tags: prompt.Tags, Thinking: prompt.Thinking, Continues: c.ContinueFinal,
		SingleCall: c.SingleCall || c.ToolChoice.Mode == ToolNamed,
	}
	if !asked.Grammar.IsZero() {
		asked.Grammar = layout.Answer(asked.Grammar)
	}
	held := asked
	if len(c.Tools) > 0 {
		var err error
		if held, err = c.expectCalls(layout, asked); err != nil {
			return nil, held, err
		}
	}
	if !held.Grammar.IsZero() && prompt.MayThink {
		held.Grammar = layout.AfterThinking(held.Grammar)
	}
	return layout, held, nil
}

// expectCalls adds the tools to layout. A model that is free to choose among
// tools that are not strict is held to nothing, and so pays for no mask.
func (c *Chat) expectCalls(layout *reply.Options, asked Constraint) (Constraint, error) {
	mode, free := c.ToolChoice.Mode, asked.Grammar.IsZero()
	if mode == ToolNone {
		if free && layout.Syntax != reply.NoCalls && layout.Syntax != reply.Llama {
			asked.Grammar = layout.Prose()
		}
		layout.Syntax = reply.NoCalls
		return asked, nil
	} else if layout.Syntax == reply.NoCalls {
		return asked, fault.Unsupported.In("tools", "the model's chat template has no tool calls in the style of Llama 3, Hermes, Qwen, Mistral, Gemma 4 or gpt-oss; leave the tools out, force a call, or load the model with a --chat-template that has")
	}
	for _, tool := range c.Tools {
		if mode == ToolNamed && tool.Name != c.ToolChoice.Name {
			continue
		}
		expected := reply.Tool{Name: tool.Name, Schema: tool.schema(), Held: tool.Strict || mode != ToolAuto}
		if expected.Held {
			var err error
			if expected.Schema, err = tool.heldSchema(); err != nil {
				return asked, err
			}
		}
		layout.Tools = append(layout.Tools, expected)
	}
	switch {
	case mode != ToolAuto:
		return Constraint{layout.Calls(), "tools"}, nil
	case !free:
		return Constraint{constrain.Alt(asked.Grammar, layout.Calls()), cmp.Or(asked.Field, "constraint")}, nil
	case slices.ContainsFunc(c.Tools, func(t Tool) bool { return t.Strict }):
		return Constraint{layout.ProseOrCalls(), "tools"}, nil
	}
	return asked, nil
}
