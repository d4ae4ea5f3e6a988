package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/llmd/llmd/ctl/client"
)

const agentRow = "agent"

// agentWords mixes prose with the paths, numbers and code that fill an agent's context.
var agentWords = strings.Fields(`the a of to and in is that it for with as on not this be are from or by we an at if when then but
	file test function value error request cache line change build returns should because before after already missing failed passed
	configuration dependency implementation directory argument timeout unexpected, again. first, done. instead; why? 42 1024 0x7f3a 3.14
	src/server/handler.go:118 README.md parse_arguments() self.buffer[index] {"status": "ok"} err!=nil --verbose HTTPClient naïve`)

// agentChat is a chat that grows by a turn in each run, as an agent's does.
type agentChat struct {
	*bench
	messages      []client.Message
	wordsPerToken float64
	// framing counts the tokens that the template puts around a turn's two messages.
	framing int
}

func (b *bench) agent() test {
	c := &agentChat{bench: b}
	return test{
		row: agentRow, work: fmt.Sprintf("a chat of %s tokens, and %s more", formatCount(b.historyTokens), formatCount(b.turnTokens)),
		// A turn's length is only near what was asked.
		tokens: b.historyTokens + (2+b.warmUps+b.runs)*b.turnTokens*5/4, sizeFlags: "--history-tokens", measure: c.measureTurn,
	}
}

func randomText(words int) string {
	text := make([]string, max(1, words))
	for i := range text {
		text[i] = agentWords[rand.IntN(len(agentWords))]
	}
	return strings.Join(text, " ")
}

// addTurn adds a short answer and a longer reply, like a tool's call and its result.
func (c *agentChat) addTurn(words int) {
	c.messages = append(c.messages, client.TextMessage("assistant", randomText(words/4)), client.TextMessage("user", randomText(words-words/4)))
}

func (c *agentChat) turnWords() int { return int(float64(c.turnTokens-c.framing) * c.wordsPerToken) }

func (c *agentChat) length(ctx context.Context) (int, error) {
	tokens, err := c.llmd.Tokenize(ctx, client.TokenizeRequest{Model: c.model.Name, Input: client.Input{Messages: c.messages}})
	if err != nil {
		return 0, fmt.Errorf("%w; random weights take the tokenizer and the chat template that lie beside their config", err)
	}
	return len(tokens.TokenIDs), nil
}

// begin writes the history and prefills it. The turns that are timed are sized by estimate,
// because counting their tokens would show them to the daemon beforehand.
func (c *agentChat) begin(ctx context.Context) error {
	if !c.model.Plan.PrefixCaching {
		return errors.New("the model has no prefix cache; load it without --no-enable-prefix-caching")
	}
	const sampleWords = 2000
	c.messages = []client.Message{client.TextMessage("user", randomText(20))}
	var lengths [3]int
	for i, words := range []int{2, sampleWords, 0} {
		var err error
		if lengths[i], err = c.length(ctx); err != nil {
			return err
		}
		c.addTurn(words)
	}
	c.messages, c.framing = c.messages[:1], lengths[1]-lengths[0]
	c.wordsPerToken = sampleWords / float64(max(1, lengths[2]-lengths[1]-c.framing))
	for length := lengths[0]; length < c.historyTokens; {
		// Half of what is missing at a time, so that the estimate's error does not add up.
		for range max(1, (c.historyTokens-length)/max(c.turnTokens, c.framing)/2) {
			c.addTurn(c.turnWords())
		}
		longer, err := c.length(ctx)
		if err != nil {
			return err
		} else if longer <= length {
			return fmt.Errorf("the chat template keeps no more than %s tokens of a chat; lower --history-tokens", formatCount(length))
		}
		length = longer
	}
	_, _, err := c.ask(ctx)
	return err
}

func (c *agentChat) ask(ctx context.Context) (firstToken time.Duration, usage client.Usage, err error) {
	req := client.GenerateRequest{Model: c.model.Name, Input: client.Input{Messages: c.messages}, Sampling: c.sampling, MaxTokens: new(1), IgnoreEOS: true}
	start, tokens := time.Now(), 0
	for chunk, err := range c.llmd.Generate(ctx, req) {
		switch {
		case err != nil:
			return 0, usage, err
		case len(chunk.TokenIDs) > 0:
			firstToken, tokens = time.Since(start), tokens+len(chunk.TokenIDs)
		case chunk.Summary != nil:
			usage = chunk.Summary.Usage
		}
	}
	return firstToken, usage, checkCount(tokens, 1)
}

func (c *agentChat) measureTurn(ctx context.Context) ([]sample, error) {
	if c.messages == nil {
		if err := c.begin(ctx); err != nil {
			return nil, err
		}
	}
	c.addTurn(c.turnWords())
	firstToken, usage, err := c.ask(ctx)
	return []sample{
		{agentRow, "ms", firstToken.Seconds() * 1000},
		{"agent_cached", "tokens", float64(usage.CachedTokens)},
		{"agent_prefilled", "tokens", float64(usage.PromptTokens - usage.CachedTokens)},
	}, err
}
