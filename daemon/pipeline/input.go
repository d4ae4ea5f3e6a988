package pipeline

import (
	"context"
	"time"

	"github.com/llmd/llmd/daemon/chat"
	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/lifecycle"
	"github.com/llmd/llmd/daemon/tokenizer"
)

const (
	// bulkyBytes is the length from which texts take turns to be encoded.
	bulkyBytes = 1 << 20
	// tidyDelay is how long after the last of them their memory goes back to the system.
	tidyDelay = 2 * time.Second
)

// Input is a prompt: a [Text], [Tokens] or a [Chat].
type Input interface{ isInput() }

// Text goes through no template.
type Text struct {
	Text string
	// Bare leaves out what the tokenizer would add, such as BOS.
	Bare bool
}

// Tokens are used as they are.
type Tokens []int32

func (Text) isInput()   {}
func (Tokens) isInput() {}
func (Chat) isInput()   {}

// Tokenized is a prompt as Generate would run it, and the context that it must fit.
type Tokenized struct {
	Tokens      []int32
	MaxModelLen int
}

// Tokenize encodes a prompt, which need not fit the context.
func (p *Pipeline) Tokenize(ctx context.Context, name string, input Input) (Tokenized, error) {
	model, err := p.models.Acquire(ctx, name)
	if err != nil {
		return Tokenized{}, err
	}
	defer model.Release()
	tokens, _, err := p.encode(ctx, model, model.Tokenizer.Forgetful(), input)
	if err == nil && len(tokens) > MaxInputTokens {
		return Tokenized{}, fault.LimitExceeded.In("input", "the text has %d tokens, and the limit is %d; send less at a time", len(tokens), MaxInputTokens)
	}
	return Tokenized{tokens, model.Plan.MaxModelLen}, err
}

// Detokenize returns the text of some tokens.
func (p *Pipeline) Detokenize(ctx context.Context, name string, tokens []int32, skipSpecial bool) (string, error) {
	model, err := p.models.Acquire(ctx, name)
	if err != nil {
		return "", err
	}
	defer model.Release()
	if model.Tokenizer == nil {
		return "", noTokenizer(model, "tokenIds")
	}
	var c checker
	if c.tokens("tokenIds", model.Vocab, tokens...); c.err != nil {
		return "", c.err
	}
	size := 0
	for _, id := range tokens {
		size += len(model.Tokenizer.Bytes(id))
	}
	if size > tokenizer.MaxText {
		return "", textTooLong("tokenIds", size)
	}
	return model.Tokenizer.Decode(tokens, skipSpecial), nil
}

// encode also returns the rendered form of a Chat.
func (p *Pipeline) encode(ctx context.Context, model *lifecycle.Model, client tokenizer.Client, input Input) (tokens []int32, prompt chat.Prompt, err error) {
	switch input := input.(type) {
	case Tokens:
		tokens = input
	case Text:
		tokens, err = p.encodeText(ctx, model, client, chat.Prompt{Text: input.Text}, !input.Bare)
	case Chat:
		if prompt, err = input.render(ctx, model); err == nil {
			tokens, err = p.encodeText(ctx, model, client, prompt, false) // the template writes BOS itself
		}
	}
	c := checker{err}
	c.tokens("input", model.Vocab, tokens...) // a tokenizer may know more tokens than its model
	return tokens, prompt, c.err
}

func (p *Pipeline) encodeText(ctx context.Context, model *lifecycle.Model, client tokenizer.Client, input chat.Prompt, addSpecial bool) (tokens []int32, err error) {
	switch size := len(input.Text); {
	case model.Tokenizer == nil:
		return nil, noTokenizer(model, "input")
	case size > tokenizer.MaxText:
		return nil, textTooLong("input", size)
	case size >= bulkyBytes:
		select {
		case p.bulky <- struct{}{}:
			defer func() {
				p.Handled(size)
				<-p.bulky
			}()
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	if input.Pieces != nil {
		tokens, err = client.EncodePieces(input.Pieces)
	} else {
		tokens, err = client.Encode(input.Text, addSpecial)
	}
	if err != nil {
		return nil, fault.InvalidArgument.In("input", "%w", err)
	}
	return tokens, nil
}

func noTokenizer(model *lifecycle.Model, field string) error {
	return fault.Unsupported.In(field, "the model %q has random weights and no tokenizer; use token ids, or load it from a folder with a tokenizer.json", model.Name)
}

func textTooLong(field string, size int) error {
	return fault.LimitExceeded.In(field, "the text has %d bytes, and the limit is %d MiB; send less at a time", size, tokenizer.MaxText>>20)
}
