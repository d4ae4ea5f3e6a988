package cuda

import (
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
)

// frame says where the current step's inputs lie on the device. For a decode
// step it depends only on the padded sizes, which is what lets a graph replay.
type frame struct {
	rows, queries               int
	rowsAt, gatherAt, queriesAt cuda.Ptr
	// dropsRows is set where the stages of the tail take only the rows that want logits.
	dropsRows bool
	// attention has an entry for each group.
	attention []attentionWork
}

type attentionWork struct {
	prefill, decode cuda.WorkList
}

// packer lays arrays end to end in host memory that is about to be copied to at.
type packer struct {
	memory []byte
	at     cuda.Ptr
	used   int
}

func reserve[T any](p *packer, n int) ([]T, cuda.Ptr) {
	start := (p.used + 7) / 8 * 8
	values := cuda.View[T](p.memory[start:])[:n]
	p.used = start + len(cuda.Bytes(values))
	return values, p.at + cuda.Ptr(start)
}

// send uploads a step through host, applies its changes of state, and sets g.frame.
func (g *gpu) send(s *step.Step, rows, queries int, host []byte) error {
	for _, admit := range s.Admits {
		g.slots[admit.Slot] = *admit.Sampling
	}
	p := packer{memory: host, at: g.buffer(g.buffers.Input)}
	g.frame.rows, g.frame.queries = rows, queries
	g.frame.dropsRows = g.inTail && len(s.Queries) < len(s.Tokens)
	g.packRows(&p, s)
	g.packQueries(&p, s)
	g.packRecurrence(&p, s)
	g.packAttention(&p, s)
	return g.uploadWithPatches(&p, s)
}

func (g *gpu) packRows(p *packer, s *step.Step) {
	var rows []cuda.Row
	rows, g.frame.rowsAt = reserve[cuda.Row](p, g.frame.rows)
	for _, span := range s.Spans {
		for i, token := range s.Tokens[span.Row : span.Row+span.Len] {
			rows[span.Row+i] = cuda.Row{Token: token, Pos: int32(span.Pos + i), Slot: int32(span.Slot)}
		}
	}
	for i := len(s.Tokens); i < len(rows); i++ {
		rows[i] = cuda.Row{Slot: cuda.NoSlot}
	}
}

func (g *gpu) packQueries(p *packer, s *step.Step) {
	var gather []int32
	var queries []cuda.Query
	gather, g.frame.gatherAt = reserve[int32](p, g.frame.queries)
	queries, g.frame.queriesAt = reserve[cuda.Query](p, g.frame.queries)
	for i, q := range s.Queries {
		gather[i], queries[i] = int32(q.Row), g.query(q)
	}
	for _, steer := range s.Steers {
		queries[steer.Query].Slot = cuda.NoSlot // its logits wait for Steer
	}
	for i := len(s.Queries); i < len(queries); i++ {
		gather[i], queries[i] = 0, cuda.Query{Slot: cuda.NoSlot}
	}
}

func (g *gpu) query(q step.Query) cuda.Query {
	settings := &g.slots[q.Slot]
	query := cuda.Query{
		Slot: int32(q.Slot), Target: q.Target, Top: -1, Biases: int32(len(settings.Bias)),
		Temperature: settings.Temperature, TopP: settings.TopP, MinP: settings.MinP,
		Repetition: settings.RepetitionPenalty, Frequency: settings.FrequencyPenalty, Presence: settings.PresencePenalty,
		Uniform: uint64(settings.Uniform(q.Index, step.PickToken) * (1 << 53)),
	}
	if settings.TopK < int(g.sampler.Vocab) {
		query.TopK = int32(settings.TopK)
	}
	if q.Logprobs {
		query.Top = int32(q.Top)
	}
	if settings.Penalised() {
		query.Penalised = 1
	}
	return query
}

func (g *gpu) packAttention(p *packer, s *step.Step) {
	g.spans = g.spans[:0]
	for _, span := range s.Spans {
		g.spans = append(g.spans, spanOf(span))
	}
	packWork := func(room int) cuda.WorkList {
		work, at := reserve[choose.Work](p, room)
		clear(work[copy(work, g.work):])
		return cuda.WorkList{At: at, Len: room}
	}
	for i, heads := range g.buffers.Heads {
		if heads.KV == 0 {
			continue
		}
		g.work = heads.PrefillWork(g.work[:0], g.spans, g.card)
		g.frame.attention[i].prefill = packWork(len(g.work))

		g.work = heads.DecodeWork(g.work[:0], g.spans, g.card)
		room := len(g.work)
		if len(s.Spans) == len(s.Tokens) {
			room = g.frame.rows + heads.Cuts(g.card) // a graph's grid is fixed
		}
		g.frame.attention[i].decode = packWork(room)
	}
}
