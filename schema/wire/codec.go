package wire

import (
	"errors"
	"fmt"
	"os"
	"time"

	"capnproto.org/go/capnp/v3"

	"github.com/llmd/llmd/schema/wire/internal/frame"
)

// codec keeps the first error of a conversion, so that the conversions read as lists of fields.
type codec struct{ err error }

func (c *codec) check(err error) {
	if c.err == nil {
		c.err = err
	}
}

// get reads a field. After an error, its result is empty and safe to read on.
func get[T any](c *codec, field func() (T, error)) T {
	v, err := field()
	c.check(err)
	return v
}

// list is any of capnp's lists.
type list[E any] interface {
	Len() int
	At(int) E
}

// getList converts a list. An empty one is nil.
func getList[T, E any, L list[E]](c *codec, field func() (L, error), convert func(*codec, E) T) []T {
	l := get(c, field)
	if l.Len() == 0 || c.err != nil {
		return nil
	}
	items := make([]T, l.Len())
	for i := range items {
		items[i] = convert(c, l.At(i))
	}
	return items
}

func getTokens(c *codec, field func() (capnp.Int32List, error)) []int32 {
	return getList(c, field, func(_ *codec, token int32) int32 { return token })
}

// getData copies bytes out of the message. None are nil.
func getData(c *codec, field func() ([]byte, error)) []byte {
	return append([]byte(nil), get(c, field)...)
}

// put allocates a struct and fills it in.
func put[T any](c *codec, allocate func() (T, error), fill func(T)) {
	if v := get(c, allocate); c.err == nil {
		fill(v)
	}
}

// putList allocates a list, unless it is empty, and fills in each element.
func putList[T, L any](c *codec, allocate func(int32) (L, error), items []T, fill func(L, int, T)) {
	if len(items) == 0 {
		return
	}
	l, err := allocate(int32(len(items)))
	c.check(err)
	for i := 0; i < len(items) && c.err == nil; i++ {
		fill(l, i, items[i])
	}
}

func decode(c *codec, f frame.Frame) Message {
	switch f.Which() {
	case frame.Frame_Which_load:
		m := get(c, f.Load)
		return &Load{
			Path: get(c, m.Path), Dummy: m.Dummy(), Plan: getData(c, m.Plan), Replacement: m.Replacement(),
			Rank: int(m.Rank()), Links: append([]*os.File(nil), make([]*os.File, m.Links())...),
		}
	case frame.Frame_Which_probe:
		return &Probe{Tokens: getTokens(c, f.Probe)}
	case frame.Frame_Which_batch:
		return &Batch{Commands: getList(c, f.Batch, decodeCommand)}
	case frame.Frame_Which_progress:
		m := get(c, f.Progress)
		return &Progress{Stage: get(c, m.Stage), Done: m.Done(), Total: m.Total()}
	case frame.Frame_Which_ready:
		return decodeReady(c, get(c, f.Ready))
	case frame.Frame_Which_failed:
		m := get(c, f.Failed)
		return &Failed{Cause: get(c, m.Cause), TooLossy: m.TooLossy(), Bereft: m.Bereft()}
	case frame.Frame_Which_report:
		return decodeReport(c, get(c, f.Report))
	}
	c.check(errors.New("unknown kind of message"))
	return nil
}

func (m *Load) encode(c *codec, f frame.Frame) {
	put(c, f.NewLoad, func(to frame.Load) {
		c.check(to.SetPath(m.Path))
		to.SetDummy(m.Dummy)
		c.check(to.SetPlan(m.Plan))
		to.SetReplacement(m.Replacement)
		to.SetRank(uint16(m.Rank))
		to.SetLinks(uint16(len(m.Links)))
	})
}

func (m *Probe) encode(c *codec, f frame.Frame) {
	c.check(f.SetProbe(capnp.Int32List{})) // marks the union even when there is no token
	putList(c, f.NewProbe, m.Tokens, capnp.Int32List.Set)
}

func (m *Progress) encode(c *codec, f frame.Frame) {
	put(c, f.NewProgress, func(to frame.Progress) {
		c.check(to.SetStage(m.Stage))
		to.SetDone(m.Done)
		to.SetTotal(m.Total)
	})
}

func (m *Ready) encode(c *codec, f frame.Frame) {
	put(c, f.NewReady, func(to frame.Ready) {
		c.check(to.SetKernels(m.Kernels))
		c.check(to.SetQuality(m.Quality))
		putList(c, to.NewNotes, m.Notes, func(l capnp.TextList, i int, note string) { c.check(l.Set(i, note)) })
	})
}

func decodeReady(c *codec, from frame.Ready) *Ready {
	m := &Ready{Kernels: get(c, from.Kernels), Quality: getData(c, from.Quality)}
	notes := get(c, from.Notes)
	for i := 0; i < notes.Len() && c.err == nil; i++ {
		note, err := notes.At(i)
		c.check(err)
		m.Notes = append(m.Notes, note)
	}
	return m
}

func (m *Failed) encode(c *codec, f frame.Frame) {
	put(c, f.NewFailed, func(to frame.Failed) {
		c.check(to.SetCause(m.Cause))
		to.SetTooLossy(m.TooLossy)
		to.SetBereft(m.Bereft)
	})
}

func (m *Batch) encode(c *codec, f frame.Frame) {
	c.check(f.SetBatch(frame.Command_List{})) // marks the union even when there is no command
	putList(c, f.NewBatch, m.Commands, func(l frame.Command_List, i int, command Command) {
		to := l.At(i)
		to.SetId(command.ID)
		to.SetVerb(uint8(command.Verb))
		if command.Request != nil {
			put(c, to.NewRequest, func(to frame.Request) { command.Request.encode(c, to) })
		}
	})
}

func decodeCommand(c *codec, from frame.Command) Command {
	command := Command{ID: from.Id(), Verb: Verb(from.Verb())}
	if command.Verb > Resume || from.HasRequest() != (command.Verb == Add) {
		c.check(fmt.Errorf("the command for request %d is malformed", command.ID))
	}
	if command.Verb == Add {
		command.Request = decodeRequest(c, get(c, from.Request))
	}
	return command
}

func (r *Request) encode(c *codec, to frame.Request) {
	putList(c, to.NewPrompt, r.Prompt, capnp.Int32List.Set)
	putList(c, to.NewOutput, r.Output, capnp.Int32List.Set)
	putList(c, to.NewStopTokens, r.StopTokens, capnp.Int32List.Set)
	to.SetMaxTokens(int64(r.MaxTokens))
	to.SetLogprobs(r.Logprobs)
	to.SetTop(int64(r.Top))
	to.SetPromptLogprobs(r.PromptLogprobs)
	to.SetPromptTop(int64(r.PromptTop))
	to.SetPromptScored(int64(r.PromptScored))
	c.check(to.SetSalt([]byte(r.Salt)))
	c.check(to.SetSpareHash([]byte(r.SpareHash)))
	to.SetBackground(r.Background)
	r.encodeGuidance(c, to)

	s := to.Sampling()
	s.SetTemperature(r.Sampling.Temperature)
	s.SetTopK(int64(r.Sampling.TopK))
	s.SetTopP(r.Sampling.TopP)
	s.SetMinP(r.Sampling.MinP)
	s.SetRepetitionPenalty(r.Sampling.RepetitionPenalty)
	s.SetFrequencyPenalty(r.Sampling.FrequencyPenalty)
	s.SetPresencePenalty(r.Sampling.PresencePenalty)
	s.SetSeed(r.Sampling.Seed)
	s.SetChoice(r.Sampling.Choice)
	putList(c, s.NewBias, r.Sampling.Bias, func(l frame.TokenValue_List, i int, b Bias) {
		l.At(i).SetToken(b.Token)
		l.At(i).SetValue(b.Value)
	})
}

func decodeRequest(c *codec, from frame.Request) *Request {
	s := from.Sampling()
	r := &Request{
		Prompt:         getTokens(c, from.Prompt),
		Output:         getTokens(c, from.Output),
		StopTokens:     getTokens(c, from.StopTokens),
		MaxTokens:      int(from.MaxTokens()),
		Logprobs:       from.Logprobs(),
		Top:            int(from.Top()),
		PromptLogprobs: from.PromptLogprobs(),
		PromptTop:      int(from.PromptTop()),
		PromptScored:   int(from.PromptScored()),
		Salt:           string(get(c, from.Salt)),
		SpareHash:      string(get(c, from.SpareHash)),
		Background:     from.Background(),
		Sampling: Sampling{
			Temperature:       s.Temperature(),
			TopK:              int(s.TopK()),
			TopP:              s.TopP(),
			MinP:              s.MinP(),
			RepetitionPenalty: s.RepetitionPenalty(),
			FrequencyPenalty:  s.FrequencyPenalty(),
			PresencePenalty:   s.PresencePenalty(),
			Seed:              s.Seed(),
			Choice:            s.Choice(),
			Bias:              getList(c, s.Bias, func(_ *codec, b frame.TokenValue) Bias { return Bias{b.Token(), b.Value()} }),
		},
	}
	r.decodeGuidance(c, from)
	return r
}

func (m *Report) encode(c *codec, f frame.Frame) {
	put(c, f.NewReport, func(to frame.Report) {
		n := to.Counters()
		n.SetRunning(m.Counters.Running)
		n.SetWaiting(m.Counters.Waiting)
		n.SetPagesUsed(m.Counters.PagesUsed)
		n.SetPagesTotal(m.Counters.PagesTotal)
		n.SetSteps(m.Counters.Steps)
		n.SetPreemptions(m.Counters.Preemptions)
		n.SetPromptTokens(m.Counters.PromptTokens)
		n.SetCachedTokens(m.Counters.CachedTokens)
		n.SetOutputTokens(m.Counters.OutputTokens)
		n.SetBusyNanoseconds(int64(m.Counters.Busy))
		n.SetStalledNanoseconds(int64(m.Counters.Stalled))
		putList(c, to.NewOutputs, m.Outputs, func(l frame.Output_List, i int, o Output) { o.encode(c, l.At(i)) })
	})
}

func decodeReport(c *codec, from frame.Report) *Report {
	n := from.Counters()
	return &Report{
		Outputs: getList(c, from.Outputs, decodeOutput),
		Counters: Counters{
			Running: n.Running(), Waiting: n.Waiting(),
			PagesUsed: n.PagesUsed(), PagesTotal: n.PagesTotal(),
			Steps: n.Steps(), Preemptions: n.Preemptions(),
			PromptTokens: n.PromptTokens(), CachedTokens: n.CachedTokens(), OutputTokens: n.OutputTokens(),
			Busy: time.Duration(n.BusyNanoseconds()), Stalled: time.Duration(n.StalledNanoseconds()),
		},
	}
}

func (o *Output) encode(c *codec, to frame.Output) {
	to.SetId(o.ID)
	to.SetCachedTokens(int32(o.CachedTokens))
	to.SetFinish(uint8(o.Finish))
	c.check(to.SetError(o.Error))
	putList(c, to.NewTokens, o.Tokens, capnp.Int32List.Set)
	putList(c, to.NewLogprobs, o.Logprobs, c.putLogprob)
	putList(c, to.NewPromptLogprobs, o.PromptLogprobs, c.putLogprob)
}

func decodeOutput(c *codec, from frame.Output) Output {
	o := Output{
		ID:             from.Id(),
		Tokens:         getTokens(c, from.Tokens),
		Logprobs:       getList(c, from.Logprobs, decodeLogprob),
		PromptLogprobs: getList(c, from.PromptLogprobs, decodeLogprob),
		CachedTokens:   int(from.CachedTokens()),
		Finish:         Finish(from.Finish()),
		Error:          get(c, from.Error),
	}
	if o.Finish > FinishError || (o.Logprobs != nil && len(o.Logprobs) != len(o.Tokens)) {
		c.check(fmt.Errorf("the output of request %d is malformed", o.ID))
	}
	return o
}

func (c *codec) putLogprob(l frame.Logprob_List, i int, p Logprob) {
	to := l.At(i)
	to.SetToken(p.Token)
	to.SetLogprob(p.Logprob)
	putList(c, to.NewTop, p.Top, func(l frame.TokenValue_List, i int, s Scored) {
		l.At(i).SetToken(s.Token)
		l.At(i).SetValue(s.Logprob)
	})
}

func decodeLogprob(c *codec, from frame.Logprob) Logprob {
	return Logprob{
		Scored: Scored{from.Token(), from.Logprob()},
		Top:    getList(c, from.Top, func(_ *codec, s frame.TokenValue) Scored { return Scored{s.Token(), s.Value()} }),
	}
}
