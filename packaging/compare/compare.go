package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// trace is what trace.py saved of transformers' run.
type trace struct {
	Layers int
	Tokens []int32
	// Scored lists the positions that have logits.
	Scored []int
	// Encoded is the text as transformers' tokenizer has it.
	Encoded []int32

	// values is the file of the embeddings, the stream after each attention and MLP, and the logits.
	values string
}

func readTrace(dir string) (*trace, error) {
	t := &trace{values: filepath.Join(dir, "trace.f32")}
	return t, quant.ReadJSON(filepath.Join(dir, "trace.json"), t)
}

// part is the verdict on one part of the model.
type part struct {
	name string
	// worst is the largest relative error of any position, and first the earliest one past the bound, or -1.
	worst float64
	first int
}

func (p part) differs() bool { return p.first >= 0 }

// compare runs the program, and reports on each part as it ends. Every part starts from
// transformers' own values, so an error shows only in the part that makes it.
func (t *trace) compare(program *op.Program, bound float64, report func(part)) error {
	program = firstLayers(program, t.Layers)
	file, err := os.Open(t.values)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	names, count := partNames(program), 0
	for id := range names {
		count += program.Ops[id].Writes().Width * len(t.positions(program.Ops[id]))
	}
	if int64(4*count) != info.Size() {
		return fmt.Errorf("llmd's %d layers give %d values, and transformers' %d give %d; compare the sizes that each reads from the config", program.Layers(), count, t.Layers, info.Size()/4)
	}

	var before []float32
	var readErr error
	_, err = ref.Trace(program, t.Tokens, t.Scored, func(o op.Op, ours []float32) {
		name, judged := names[o.Writes().ID]
		if !judged {
			return
		}
		data, theirs := make([]byte, 4*len(ours)), make([]float32, len(ours))
		if _, err := io.ReadFull(file, data); err != nil {
			readErr = err
			return
		}
		quant.F32.Decode(theirs, data)
		if !adds(o) {
			before = make([]float32, len(ours))
		}
		p, width := part{name: name, first: -1}, o.Writes().Width
		for i, pos := range t.positions(o) {
			e := relativeError(ours[i*width:][:width], theirs[i*width:], before[i*width:])
			if p.worst = max(p.worst, e); !(e <= bound) && !p.differs() {
				p.first = pos
			}
		}
		report(p)
		before = theirs
		copy(ours, theirs)
	})
	return errors.Join(err, readErr)
}

// positions returns the position of each row of an op's result.
func (t *trace) positions(o op.Op) []int {
	if o.Writes().Sampled {
		return t.Scored
	}
	all := make([]int, len(t.Tokens))
	for i := range all {
		all[i] = i
	}
	return all
}

// partNames names the ops whose results the trace has, by their places in the program.
func partNames(p *op.Program) map[int]string {
	embedded := 0
	if _, scaled := p.Ops[1].(op.Scale); scaled {
		embedded++
	}
	names, layer, kind, lastMLP := map[int]string{embedded: "embeddings", p.Logits().ID: "head"}, -1, "", -1
	for i, o := range p.Ops {
		switch o.(type) {
		case op.Attend:
			layer, kind, lastMLP = layer+1, "attention", -1
		case op.DeltaRule:
			layer, kind, lastMLP = layer+1, "delta rule", -1
		}
		if layer < 0 || !adds(o) {
			continue
		}
		if names[i] = fmt.Sprintf("layer %d %s", layer, kind); kind == "MLP" {
			delete(names, lastMLP) // of the sums after attention, the trace has only the last
			lastMLP = i
		}
		kind = "MLP"
	}
	return names
}

func adds(o op.Op) bool {
	_, plain := o.(op.Add)
	_, normed := o.(op.AddNormed)
	return plain || normed
}

// firstLayers leaves out the later layers, as a pipeline's first stage does, and keeps the head.
func firstLayers(p *op.Program, layers int) *op.Program {
	if layers >= p.Layers() {
		return p
	}
	cut := p.Shard(1, []int{layers, p.Layers() - layers}, 0)
	x := cut.Ops[len(cut.Ops)-1].Reads()[0]
	cut.Ops = cut.Ops[:len(cut.Ops)-1] // the Send
	for _, o := range p.Ops[slices.IndexFunc(p.Ops, func(o op.Op) bool { return o.Writes().Sampled }):] {
		switch o := o.(type) {
		case op.SampledRows:
			x = cut.SampledRows(x)
		case op.RMSNorm:
			x = cut.RMSNorm(x, o.Norm)
		case op.Linear:
			x = cut.Linear(x, o.Weight)
		case op.Scale:
			x = cut.Scale(x, o.By, o.Cap)
		}
	}
	return cut
}

// relativeError is measured against what the part added to the stream, which may be far
// less than the stream holds. A share of that stays in, as the sum itself is rounded.
func relativeError(ours, theirs, before []float32) float64 {
	const streamShare = 0.01
	var wrong, added, stream float64
	square := func(x float32) float64 { return float64(x) * float64(x) }
	for i, x := range ours {
		wrong, added, stream = wrong+square(x-theirs[i]), added+square(theirs[i]-before[i]), stream+square(theirs[i])
	}
	if wrong == 0 {
		return 0
	}
	return math.Sqrt(wrong) / (math.Sqrt(added) + streamShare*math.Sqrt(stream))
}
