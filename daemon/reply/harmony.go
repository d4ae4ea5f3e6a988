package reply

import (
	"strings"

	"github.com/llmd/llmd/engine/constrain"
)

// In harmony, gpt-oss's format, a reply is several messages. Each has a header that names its
// channel, and perhaps a recipient. The prompt ends inside the first header.
const (
	harmonyStart, harmonyEnd = "<|start|>", "<|end|>"
	harmonyChannel           = "<|channel|>"
	harmonyType              = "<|constrain|>"
	harmonyBody              = "<|message|>"
	harmonyCall              = "<|call|>"
	harmonyRole              = "assistant"
	harmonyThoughts          = "analysis"
	harmonyTools             = "functions."
)

// HarmonyNoThoughts, after a prompt, is thinking that has ended.
const HarmonyNoThoughts = harmonyChannel + harmonyThoughts + harmonyBody + harmonyEnd + harmonyStart + harmonyRole

// messages reads a reply in harmony. Text before any header goes on with the prompt's last message.
func (p *Parser) messages() {
	for spoke := map[Kind]bool{}; !p.atEnd(); {
		p.forget()
		channel, recipient := p.header()
		kind := Text
		if name := strings.TrimPrefix(recipient, harmonyTools); name != "" && p.Syntax == Harmony {
			if p.harmonyCall(name); p.full() || p.acceptAfterSpace(harmonyCall) {
				return
			}
		} else if channel == harmonyThoughts || recipient != "" {
			kind = Reasoning
		}
		p.thinking = kind == Reasoning
		for first := true; !p.atEnd() && !p.try(p.messageEnd); first = false {
			if p.forget(); first && spoke[kind] {
				p.emit(kind, "\n\n")
			}
			spoke[kind] = true
			p.emit(kind, p.character())
		}
		p.thinking = false
	}
}

// header takes its parts in any order, as models write them. It may lack its end.
func (p *Parser) header() (channel, recipient string) {
	begun := p.accept(harmonyStart)
	if begun {
		p.name()
	}
	for p.try(func() bool {
		switch p.space(); {
		case p.accept(harmonyChannel):
			channel = p.name()
		case p.accept(harmonyType):
			p.name()
		case (begun || p.Syntax == Harmony) && p.accept("to="):
			recipient = p.name()
		default:
			return begun && p.name() != "" && p.sees(harmonyBody) // the body's type
		}
		return true
	}) {
		begun = true
	}
	if begun {
		p.acceptAfterSpace(harmonyBody)
	}
	return channel, recipient
}

// messageEnd counts only before the next header, since a body may quote it.
func (p *Parser) messageEnd() bool {
	return (p.accept(harmonyEnd) || p.accept(harmonyCall)) && (p.atEnd() || p.sees(harmonyStart) || p.sees(harmonyChannel))
}

// harmonyCall passes on even a body that is no object, such as a program for a tool that was not offered.
func (p *Parser) harmonyCall(name string) {
	p.begin(name)
	if p.space(); p.sees("{") {
		p.streamArguments()
		return
	}
	for !p.atEnd() && !p.sees(harmonyCall) && !p.sees(harmonyEnd) {
		p.emit(Arguments, p.character())
	}
}

func harmonyMessage(header string, body constrain.Expr, typed bool) constrain.Expr {
	parts := []constrain.Expr{constrain.Marker(harmonyChannel), constrain.Literal(header)}
	if typed {
		parts = append(parts, constrain.Optional(constrain.Seq(constrain.Literal(" "), constrain.Marker(harmonyType), constrain.Literal("json"))))
	}
	return constrain.Seq(append(parts, constrain.Marker(harmonyBody), body)...)
}

// harmonyAside describes a message that another must follow.
func harmonyAside(channel string) constrain.Expr {
	body := constrain.Seq(constrain.Without(harmonyEnd), constrain.Marker(harmonyEnd), constrain.Marker(harmonyStart), constrain.Literal(harmonyRole))
	return constrain.Optional(harmonyMessage(channel, body, false))
}
