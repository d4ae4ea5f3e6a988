// Package reply divides an assistant's text, as it is generated, into reasoning,
// text and tool calls. What comes out does not depend on where the text was cut
// into pieces.
package reply

import (
	"iter"
	"strings"
)

// Syntax is the way a family of models writes tool calls.
type Syntax int

// The syntaxes.
const (
	NoCalls     Syntax = iota
	Hermes             // <tool_call>{"name": "f", "arguments": {}}</tool_call>, which Qwen uses too
	QwenXML            // <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
	Llama              // {"name": "f", "parameters": {}}
	MistralList        // [TOOL_CALLS][{"name": "f", "arguments": {}}]
	MistralArgs        // [TOOL_CALLS]f[ARGS]{}
	MistralID          // [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}
	Gemma              // <|tool_call>call:f{x:1}<tool_call|>
	Harmony            // <|channel|>commentary to=functions.f<|message|>{}<|call|>
)

const (
	callOpen, callClose   = "<tool_call>", "</tool_call>"
	functionOpen          = "<function="
	functionClose         = "</function>"
	paramOpen, paramClose = "<parameter=", "</parameter>"
	pythonTag             = "<|python_tag|>"
	mistralCalls          = "[TOOL_CALLS]"
	mistralID             = "[CALL_ID]"
	mistralArgs           = "[ARGS]"
)

// Tags enclose a model's thinking.
type Tags struct {
	Open, Close string
	// Channel, if there is one, is the word after Open. Such thinking cannot be left in the text, whose markers are hidden.
	Channel string
}

// The tags in use.
var (
	ThinkTags   = Tags{Open: "<think>", Close: "</think>"}
	MistralTags = Tags{Open: "[THINK]", Close: "[/THINK]"}
	GemmaTags   = Tags{"<|channel>", "<channel|>", "thought"}
	// With HarmonyTags, text and calls are in channels too.
	HarmonyTags = Tags{harmonyChannel, harmonyEnd, harmonyThoughts}
)

// A Tool is what must be known of a function to read, or to force, a call of it.
type Tool struct {
	Name string
	// Schema describes the arguments.
	Schema string
	// Held says that the Grammar holds the arguments to the schema.
	Held bool
}

// Options say what to look for. With the zero value all is text.
type Options struct {
	Syntax Syntax
	Tools  []Tool
	// SingleCall ends the reply with its first call.
	SingleCall bool
	Tags       Tags
	// Thinking says that the prompt has opened the thinking.
	Thinking bool
	// Continues says that the prompt ends within the text of a message.
	Continues bool
}

// Markers lists the special tokens that a Parser must be shown.
func (o *Options) Markers() []string {
	markers := []string{o.Tags.Open, o.Tags.Close}
	if o.Tags == HarmonyTags {
		return append(markers, harmonyStart, harmonyType, harmonyBody, harmonyCall)
	}
	switch o.Syntax {
	case Gemma:
		return append(markers, gemmaOpen, gemmaClose, gemmaQuote, gemmaResults)
	case Hermes, QwenXML:
		return append(markers, callOpen, callClose)
	case Llama:
		return append(markers, pythonTag)
	case MistralList, MistralArgs, MistralID:
		return append(markers, mistralCalls, mistralID, mistralArgs)
	}
	return markers
}

func (o *Options) tool(name string) (Tool, bool) {
	for _, tool := range o.Tools {
		if tool.Name == name {
			return tool, true
		}
	}
	return Tool{Name: name}, false
}

// Kind says what an Event holds.
type Kind int

// The kinds of event.
const (
	Reasoning Kind = iota
	Text
	Call      // a tool's name, which begins a call
	Arguments // more of the last call's JSON
)

// An Event is the next part of a reply. Its text is whole characters.
type Event struct {
	Kind Kind
	Text string
}

// A Parser reads one reply. It is written as if the whole text were there, and
// runs as a coroutine that waits wherever it would read past the end.
type Parser struct {
	Options
	scanner
	resume func() (struct{}, bool)
	stop   func()

	events   []Event
	open     strings.Builder // the text of the last event, which may still grow
	thinking bool
	calls    int
	yielded  bool // the model waits for its tools
	done     bool
}

// NewParser starts a reply. The caller must call End.
func NewParser(o Options) *Parser {
	p := &Parser{Options: o}
	p.resume, p.stop = iter.Pull(func(yield func(struct{}) bool) {
		p.wait = func() bool { return yield(struct{}{}) }
		if o.Tags == HarmonyTags {
			p.messages()
		} else {
			p.reasoning()
			p.content()
		}
		p.done = true
	})
	return p
}

// Push takes more text, in whole characters, and returns what is now certain.
func (p *Parser) Push(text string) []Event {
	p.buffer = append(p.buffer, text...)
	p.resume()
	return p.take()
}

// End returns what was held back. It may be called again.
func (p *Parser) End() []Event {
	p.stop()
	return p.take()
}

// InReasoning reports whether the text so far ends inside the thinking.
func (p *Parser) InReasoning() bool { return p.thinking }

// Done reports whether the reply has ended, as it does after a SingleCall.
func (p *Parser) Done() bool { return p.done }

func (p *Parser) emit(kind Kind, text string) {
	if text == "" {
		return
	}
	if last := len(p.events) - 1; last < 0 || p.events[last].Kind != kind || kind == Call {
		p.events = append(p.events, Event{Kind: kind})
		p.open.Reset()
	}
	p.open.WriteString(text)
	p.events[len(p.events)-1].Text = p.open.String()
}

func (p *Parser) take() (events []Event) {
	events, p.events = p.events, nil
	return events
}

// reasoning reads the thinking, without the space around it.
func (p *Parser) reasoning() {
	if p.Tags.Open == "" {
		return
	}
	if p.acceptAfterSpace(p.Tags.Open) {
		p.accept(p.Tags.Channel)
	} else if !p.Thinking {
		return
	}
	p.thinking = true
	p.space()
	for {
		p.forget()
		gap := p.space()
		if p.atEnd() || p.accept(p.Tags.Close) {
			break
		}
		p.emit(Reasoning, gap+p.character())
	}
	p.thinking = false
	p.space()
}

// content reads text and calls. Space before a call, or after the last, is layout.
func (p *Parser) content() {
	for prose := false; !p.full(); {
		p.forget()
		gap := ""
		if p.Syntax != NoCalls {
			gap = p.space()
		}
		switch {
		case p.atEnd():
			if prose || p.calls == 0 {
				p.emit(Text, gap)
			}
			return
		case p.try(func() bool { return p.call(prose) }):
			prose = false
		default:
			p.emit(Text, gap+p.character())
			prose = true
		}
	}
}

func (p *Parser) full() bool { return p.yielded || p.SingleCall && p.calls > 0 }

// begin commits to a call: whatever follows, its start is no longer text.
func (p *Parser) begin(name string) {
	p.calls++
	p.emit(Call, name)
}

// call reads a call, or reports false having emitted nothing. A tool that was
// not offered counts only behind a marker, where the intent is plain.
func (p *Parser) call(prose bool) bool {
	switch p.Syntax {
	case Hermes:
		return p.accept(callOpen) && p.jsonCall(true) && p.skip(callClose)
	case QwenXML:
		marked := p.accept(callOpen)
		return p.xmlCall(marked) && p.skip(callClose)
	case Llama:
		marked := p.accept(pythonTag)
		return (marked || !prose) && p.jsonCall(marked) && p.skip(";")
	case MistralList, MistralArgs, MistralID:
		return p.accept(mistralCalls) && (p.try(p.callList) || p.namedCall())
	case Gemma:
		return p.gemmaCall()
	}
	return false
}

// skip passes over what ends a call, which models sometimes leave out.
func (p *Parser) skip(literal string) bool {
	if !p.full() {
		p.acceptAfterSpace(literal)
	}
	return true
}

func (p *Parser) callList() bool {
	if !p.acceptAfterSpace("[") || !p.jsonCall(true) {
		return false
	}
	for !p.full() && p.try(func() bool { return p.acceptAfterSpace(",") && p.jsonCall(true) }) {
	}
	return p.skip("]")
}

func (p *Parser) namedCall() bool {
	p.space()
	name := p.name()
	if p.accept(mistralID) {
		p.name()
	}
	p.accept(mistralArgs)
	if p.space(); name == "" || !p.sees("{") {
		return false
	}
	p.begin(name)
	p.streamArguments()
	return true
}
