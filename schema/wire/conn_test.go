package wire

import (
	"bytes"
	"errors"
	"io"
	"reflect"
	"testing"

	"golang.org/x/sync/errgroup"
)

// examples sets every field of every message.
func examples() []Message {
	logprob := Logprob{Scored{7, -0.5}, []Scored{{8, -0.25}, {7, -0.5}}}
	return []Message{
		&Load{Path: "/models/tiny", Dummy: true, Plan: []byte(`{"MaxSeqs":4}`), Replacement: true},
		&Probe{},
		&Probe{[]int32{1, 2}},
		&Batch{},
		&Batch{[]Command{
			{Verb: Add, ID: 1 << 40, Request: &Request{
				Prompt: []int32{1, 2, 3}, Output: []int32{4}, MaxTokens: 5, StopTokens: []int32{6, 7},
				Logprobs: true, Top: 8, PromptLogprobs: true, PromptTop: 9, PromptScored: 2,
				Salt: "uid 1000", SpareHash: "\x00\xff", Background: true,
				Sampling:   Sampling{0.7, 40, 0.9, 0.05, 1.1, 0.2, 0.3, []Bias{{10, -100}}, 1 << 63, 11, Shaping{1, 2, 3, 4, 5, 6, 7, 8}},
				Guidance:   Guidance{[]byte{0, 1}, true, []string{"a\x00", "b"}, []string{"c"}, 12, DRY{0.8, 1.75, 13, 14, []string{"\n"}}},
				Vocabulary: &Vocabulary{[]byte("ab\xff"), []uint32{1, 1, 3}, []int32{2}},
			}},
			{Verb: Pause, ID: 2}, {Verb: Resume, ID: 3}, {Verb: Cancel, ID: 4},
		}},
		&Progress{Stage: "reading weights", Done: 1 << 33, Total: 1 << 34},
		&Ready{Kernels: "avx2", Notes: []string{"One.", "Two."}, Quality: []byte("{}")},
		&Failed{Cause: "out of memory", TooLossy: true},
		&Report{
			Outputs: []Output{
				{ID: 1, Tokens: []int32{7}, Logprobs: []Logprob{logprob}, PromptLogprobs: []Logprob{logprob, {}}, CachedTokens: 16},
				{ID: 2, Finish: FinishError, Error: "not finite"},
			},
			Counters: Counters{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11},
		},
	}
}

// exchange sends messages over a real socket, closes it, and returns what arrived.
func exchange(t *testing.T, send func(*Conn) error) []Message {
	t.Helper()
	near, file, err := Pair()
	if err != nil {
		t.Fatal(err)
	}
	far, err := FileConn(file)
	if err != nil {
		t.Fatal(err)
	}
	var sender errgroup.Group
	sender.Go(func() error { return errors.Join(send(near), near.Close()) })
	var got []Message
	m, err := far.Receive()
	for ; err == nil; m, err = far.Receive() {
		got = append(got, m)
	}
	if !errors.Is(err, io.EOF) {
		t.Errorf("the stream ended with %v", err)
	}
	if err := errors.Join(far.Close(), sender.Wait()); err != nil {
		t.Fatal(err)
	}
	return got
}

func TestEveryMessageArrivesWhole(t *testing.T) {
	for _, m := range examples() {
		got := exchange(t, func(c *Conn) error { return c.Send(m) })
		if !reflect.DeepEqual(got, []Message{m}) {
			t.Errorf("sent %+v, got %+v", m, got)
		}
	}
}

func TestALargeBatchIsCutAndALargeRequestRefused(t *testing.T) {
	const limit = 4096
	salt := string(make([]byte, limit))
	add := func(id uint64, salt string) Command { return Command{ID: id, Request: &Request{Salt: salt}} }
	first, second := add(1, salt[len(salt)/2:]), add(2, salt[len(salt)/2:])
	got := exchange(t, func(c *Conn) error {
		c.decoder.MaxMessageSize = limit
		if err := c.Send(&Batch{[]Command{add(3, salt)}}); !errors.Is(err, ErrTooLarge) {
			t.Errorf("a request past the limit gave %v", err)
		}
		return c.Send(&Batch{[]Command{first, second}})
	})
	if !reflect.DeepEqual(got, []Message{&Batch{[]Command{first}}, &Batch{[]Command{second}}}) {
		t.Errorf("got %d messages, want each request in its own", len(got))
	}
}

type buffer struct{ *bytes.Buffer }

func (buffer) Close() error { return nil }

func receive(data []byte) (Message, error) { return NewConn(buffer{bytes.NewBuffer(data)}).Receive() }

func mustMarshal(t testing.TB, m Message) []byte {
	t.Helper()
	data, err := marshal(m)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestMalformedFramesAreErrors(t *testing.T) {
	for name, data := range map[string][]byte{
		"cut off":        mustMarshal(t, &Failed{Cause: "a long cause"})[:20],
		"past the limit": {0, 0, 0, 0, 0, 0, 0, 1},
		"millions of nothing": {
			0, 0, 0, 0, 5, 0, 0, 0, // one segment of five words
			0, 0, 0, 0, 1, 0, 1, 0, // the root
			5, 0, 0, 0, 0, 0, 0, 0, // is a report
			0, 0, 0, 0, 0, 0, 1, 0, // whose outputs are
			1, 0, 0, 0, 7, 0, 0, 0, // a list of structs in no words
			0, 0, 0, 1, 0, 0, 0, 0, // 1<<22 of them
		},
		"unknown verb":         mustMarshal(t, &Batch{[]Command{{Verb: Resume + 1}}}),
		"add with no request":  mustMarshal(t, &Batch{[]Command{{Verb: Add}}}),
		"unknown finish":       mustMarshal(t, &Report{Outputs: []Output{{Finish: FinishError + 1}}}),
		"logprobs of no token": mustMarshal(t, &Report{Outputs: []Output{{Logprobs: []Logprob{{}}}}}),
	} {
		if m, err := receive(data); err == nil || errors.Is(err, io.EOF) {
			t.Errorf("%s: got a %T and %v", name, m, err)
		}
	}
}

func FuzzReceive(f *testing.F) {
	for _, m := range examples() {
		f.Add(mustMarshal(f, m))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := receive(data)
		if err != nil {
			return
		}
		canonical := mustMarshal(t, m)
		again, err := receive(canonical)
		if err != nil || !bytes.Equal(mustMarshal(t, again), canonical) {
			t.Fatalf("%+v came back as %+v, %v", m, again, err)
		}
	})
}
