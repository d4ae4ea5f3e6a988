package pipeline

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/llmd/llmd/daemon/chat"
	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/lifecycle"
	"github.com/llmd/llmd/daemon/reply"
)

// Chat is rendered by the model's template.
type Chat struct {
	Messages []Message
	// Variables is empty, or a JSON object for the template.
	Variables          string
	NoGenerationPrompt bool
	// ContinueFinal has the model go on with the last message, which is its own.
	ContinueFinal bool

	Tools      []Tool
	ToolChoice ToolChoice
	// SingleCall ends the answer after its first tool call.
	SingleCall bool

	// SplitReasoning puts thinking in Delta.Reasoning, and not in Delta.Text. Tools
	// and constraints imply it.
	SplitReasoning bool
	// ReasoningEffort is empty, "none", which turns thinking off, or a level such as "high".
	ReasoningEffort string
}

type (
	// Message is one turn of a chat.
	Message = chat.Message
	// ToolCall is the model's request to run a tool.
	ToolCall = chat.ToolCall
)

const noEffort = "none"

var efforts = []string{noEffort, "minimal", "low", "medium", "high", "xhigh", "max"}

func (c *Chat) render(ctx context.Context, model *lifecycle.Model) (chat.Prompt, error) {
	if model.Tokenizer == nil {
		return chat.Prompt{}, noTokenizer(model, "input")
	} else if model.Template == nil {
		return chat.Prompt{}, model.NoTemplate
	} else if err := c.checkTools(); err != nil {
		return chat.Prompt{}, err
	}
	request := chat.Request{
		Messages: c.Messages, Tools: c.toolsJSON(model.Tokenizer.Mistral() != nil), Kwargs: json.RawMessage(c.Variables),
		AddGenerationPrompt: !c.NoGenerationPrompt, ContinueFinal: c.ContinueFinal,
	}
	if c.ReasoningEffort != "" && !slices.Contains(efforts, c.ReasoningEffort) {
		return chat.Prompt{}, fault.InvalidArgument.In("reasoningEffort", "reasoningEffort is %.40q; it must be one of %s", c.ReasoningEffort, strings.Join(efforts, ", "))
	} else if c.ReasoningEffort == noEffort {
		request.NoThinking = true
	} else {
		request.Effort = c.ReasoningEffort
	}
	prompt, err := model.Template.Prompt(ctx, request.Quoted(model.Tokenizer.Quote))
	if err == nil && prompt.Syntax == reply.NoCalls && c.forcesCall() && !c.ContinueFinal {
		// The grammar leaves the model no way to get the form wrong, so any model will do.
		request.Tools, request.Messages = nil, append(slices.Clip(c.Messages), c.askForCall())
		prompt, err = model.Template.Prompt(ctx, request.Quoted(model.Tokenizer.Quote))
		prompt.Syntax = reply.Llama
	}
	switch {
	case errors.Is(err, chat.ErrBadRequest):
		err = fault.InvalidArgument.In("chat", "%w", err)
	case errors.Is(err, chat.ErrTemplate):
		err = fault.InvalidModel.In("chat", "%w", err)
	}
	return prompt, err
}
