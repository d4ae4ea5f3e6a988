package ranks

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/llmd/llmd/engine/step"
)

// maxFrameBytes is far above a step that admits the longest prompts to every slot of a card.
const maxFrameBytes = 1 << 30

// verb is a frame's first byte. Rank 0 sends those that mirror its calls to a back end.
type verb byte

const (
	launch verb = iota
	steer
	collect
	runExact
	logits
	// These go to rank 0. So do the logits that it asked for.
	ready
	results
)

// frame is a message that is being written or read. One description of each type
// serves both ways, and reading reuses the slices that it finds, so a step allocates nothing.
type frame struct {
	bytes   []byte
	reading bool
	broken  bool
}

const headerBytes = 5

func (f *frame) begin(v verb) *frame {
	f.bytes = append(f.bytes[:0], 0, 0, 0, 0, byte(v))
	return f
}

func (f *frame) sendTo(w io.Writer) error {
	binary.LittleEndian.PutUint32(f.bytes, uint32(len(f.bytes)-headerBytes))
	_, err := w.Write(f.bytes)
	return err
}

// receiver reads frames, each of which is valid until the next.
type receiver struct {
	stream *bufio.Reader
	header [headerBytes]byte
	buffer []byte
	frame
}

func newReceiver(r io.Reader) *receiver { return &receiver{stream: bufio.NewReaderSize(r, 64<<10)} }

func (r *receiver) next() (verb, error) {
	if _, err := io.ReadFull(r.stream, r.header[:]); err != nil {
		return 0, err
	}
	size := int(binary.LittleEndian.Uint32(r.header[:]))
	if size > maxFrameBytes {
		return 0, fmt.Errorf("a message of %d bytes is past the limit", size)
	}
	r.buffer = slices.Grow(r.buffer[:0], size)[:size]
	r.frame = frame{bytes: r.buffer, reading: true}
	_, err := io.ReadFull(r.stream, r.buffer)
	return verb(r.header[4]), err
}

var errMalformed = errors.New("a message between ranks is malformed")

// end checks that all of a frame has been read, and no more.
func (f *frame) end() error {
	if f.broken || len(f.bytes) > 0 {
		return errMalformed
	}
	return nil
}

func word[T ~int | ~int32 | ~uint32](f *frame, v *T) {
	switch {
	case !f.reading:
		f.bytes = binary.LittleEndian.AppendUint32(f.bytes, uint32(*v))
	case len(f.bytes) < 4:
		f.broken, *v = true, 0
	default:
		*v, f.bytes = T(int32(binary.LittleEndian.Uint32(f.bytes))), f.bytes[4:]
	}
}

func (f *frame) ints(all ...*int) {
	for _, v := range all {
		word(f, v)
	}
}

func (f *frame) float(v *float32) {
	bits := math.Float32bits(*v)
	if word(f, &bits); f.reading {
		*v = math.Float32frombits(bits)
	}
}

func (f *frame) flag(v *bool) {
	n := 0
	if *v {
		n = 1
	}
	if word(f, &n); f.reading {
		*v = n != 0
	}
}

func (f *frame) long(v *uint64) {
	low, high := uint32(*v), uint32(*v>>32)
	word(f, &low)
	if word(f, &high); f.reading {
		*v = uint64(high)<<32 | uint64(low)
	}
}

func list[S ~[]T, T any](f *frame, items *S, each func(*frame, *T)) {
	n := len(*items)
	if word(f, &n); f.reading {
		if n < 0 || n > len(f.bytes)/4 {
			f.broken, n = true, 0
		}
		*items = slices.Grow((*items)[:0], n)[:n]
	}
	for i := range *items {
		each(f, &(*items)[i])
	}
}

func (f *frame) tokens(v *[]int32) { list(f, v, func(f *frame, token *int32) { word(f, token) }) }

// step leaves out the results, and what the steers will hold.
func (f *frame) step(s *step.Step) {
	list(f, &s.Admits, (*frame).admit)
	list(f, &s.Tables, func(f *frame, u *step.TableUpdate) {
		f.ints(&u.Table, &u.Slot, &u.First)
		f.tokens(&u.Pages)
	})
	f.tokens(&s.Tokens)
	list(f, &s.Spans, func(f *frame, s *step.Span) {
		f.ints(&s.Slot, &s.Row, &s.Pos, &s.Len)
		word(f, &s.From)
		word(f, &s.To)
	})
	list(f, &s.Snapshots, func(f *frame, s *step.Snapshot) {
		word(f, &s.Row)
		word(f, &s.State)
	})
	list(f, &s.Queries, func(f *frame, q *step.Query) {
		f.ints(&q.Row, &q.Slot, &q.Index, &q.Top)
		word(f, &q.Target)
		f.flag(&q.Logprobs)
	})
	list(f, &s.Steers, func(f *frame, s *step.Steer) { word(f, &s.Query) })
}

func (f *frame) admit(a *step.Admit) {
	if f.reading { // a back end may keep the settings
		*a = step.Admit{Sampling: new(step.Sampling)}
	}
	s := a.Sampling
	f.ints(&a.Slot, &s.TopK)
	f.tokens(&a.Prompt)
	f.tokens(&a.Output)
	for _, v := range [...]*float32{
		&s.Temperature, &s.TopP, &s.MinP, &s.RepetitionPenalty, &s.FrequencyPenalty, &s.PresencePenalty,
		&s.DynatempMin, &s.DynatempMax, &s.DynatempExponent, &s.TopNSigma, &s.TopA, &s.TypicalP, &s.XTCProbability, &s.XTCThreshold,
	} {
		f.float(v)
	}
	list(f, &s.Bias, (*frame).bias)
	f.long(&s.Seed)
	word(f, &s.Choice)
}

func (f *frame) bias(b *step.Bias) {
	word(f, &b.Token)
	f.float(&b.Value)
}

func (f *frame) steers(s *step.Step) {
	for i := range s.Steers {
		steer := &s.Steers[i]
		list(f, &steer.Bias, (*frame).bias)
		if list(f, &steer.Allowed, func(f *frame, bits *uint32) { word(f, bits) }); f.reading && len(steer.Allowed) == 0 {
			steer.Allowed = nil
		}
	}
}

// results has only as many alternatives as each query asked for.
func (f *frame) results(s *step.Step) {
	for i, q := range s.Queries {
		r := &s.Results[i]
		if f.reading {
			*r = step.Result{}
		}
		f.scored(&r.Scored)
		f.flag(&r.NonFinite)
		for j := range min(q.Top, step.MaxTop) {
			f.scored(&r.Top[j])
		}
	}
}

func (f *frame) scored(s *step.Scored) {
	word(f, &s.Token)
	f.float(&s.Logprob)
}

func (f *frame) floats(all []float32) {
	for i := range all {
		f.float(&all[i])
	}
}
