package backendtest

import (
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// layer says how one layer's seven matrices are stored.
type layer struct {
	name string
	// layouts are dealt out to the matrices in turn.
	layouts []quant.Layout
	// orders is the number of input orders that are dealt out likewise.
	orders int
}

// layers lists every example layout, and the ways that checkpoints order and mix them.
func layers() []layer {
	var all []layer
	named := map[string]quant.Layout{"dense": {Code: quant.BF16}}
	for _, e := range quant.ExampleLayouts() {
		all, named[e.Name] = append(all, layer{e.Name, []quant.Layout{e.Layout}, 0}), e.Layout
	}
	of := func(names ...string) (layouts []quant.Layout) {
		for _, name := range names {
			layouts = append(layouts, named[name])
		}
		return layouts
	}
	return append(all,
		layer{"dense", of("dense"), 0},
		layer{"one-order", of("int4-g32-bf16-zint"), 1},
		layer{"own-orders", of("int3-g32-f16", "int8-g32-f16-zint"), 3},
		layer{"mixed-with-dense", of("int4-g128-f16-zint", "dense", "int8-row"), 0},
		layer{"mixed-inputs", of("fp8-static", "w8a8-rotate64", "nvfp4", "fp8-dynamic"), 0},
	)
}

// stack is a small model with a layer of each listed kind, so that one load tests them all.
type stack []layer

func (s stack) name() string { return strings.Join(s.names(), "+") }

func (s stack) names() (names []string) {
	for _, l := range s {
		names = append(names, l.name)
	}
	return names
}

// A stack's sizes. Its last layer has a window.
const (
	stackVocab  = 67
	stackConfig = `{"model_type":"qwen2","vocab_size":%d,"hidden_size":128,"intermediate_size":%d,"num_hidden_layers":%d,
		"num_attention_heads":%d,"num_key_value_heads":%d,"head_dim":32,"use_sliding_window":true,"sliding_window":37,"max_window_layers":%d}`
)

type stackShape struct {
	inner, heads, kvHeads int
	experts               bool
}

func (c Config) prepareStack(t *testing.T, s stack, room size, weights map[*layer][]quant.Matrix) load {
	return c.prepareShaped(t, s, stackShape{inner: 256, heads: 4, kvHeads: 2}, room, weights)
}

func (c Config) prepareShaped(t *testing.T, s stack, shape stackShape, room size, weights map[*layer][]quant.Matrix) load {
	dir := t.TempDir()
	config := fmt.Appendf(nil, choose(shape.experts, expertStackConfig, stackConfig), stackVocab, shape.inner, len(s), shape.heads, shape.kvHeads, max(1, len(s)-1))
	must(t, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
	l := c.prepare(t, dir, model.Options{RandomWeights: true}, room)
	s.fill(l.program, weights)
	l.source.Layers = s.names()
	l.recount()
	return l
}

// fill replaces a program's weights. It keeps the matrices in made, if that is not nil, for the next load.
func (s stack) fill(program *op.Program, made map[*layer][]quant.Matrix) {
	const partsOfALayer = 7
	parts := 0
	for _, o := range program.Ops {
		switch o := o.(type) {
		case op.Embed:
			o.Table.Parts = []quant.Matrix{s[0].table(o.Table)}
		case op.RMSNorm:
			// Narrow integers have a mean. Under scales of one sign it would grow with each layer and drown the tokens.
			v, hash := o.Norm.Scale, noise(o.Norm.Scale.Name)
			v.Parts = []quant.Matrix{computed(1, v.Len, func(_, col int) float32 {
				return (0.6 + float32(hash(col))/(1<<32)) * (float32(hash(col)&2) - 1)
			})}
		case op.Experts: // in place of gate, up and down
			s[parts/partsOfALayer].fillMixture(o.Mixture)
			parts += 3
		case op.Linear:
			m := o.Weight
			for i, part := range m.Parts {
				// The head follows the last layer, and is stored as one more of its matrices.
				at := min(parts/partsOfALayer, len(s)-1)
				l, index := &s[at], parts-at*partsOfALayer
				rows, cols := part.Shape()
				if parts++; index < len(made[l]) {
					m.Parts[i] = made[l][index]
				} else if m.Parts[i] = l.matrix(index, rows, cols); made != nil {
					made[l] = append(made[l], m.Parts[i])
				}
			}
			if m.Bias != nil {
				bias, at := uniform(m.Bias.Name, 1, m.Bias.Len, 0, 0.7), quant.Slice{Rows: 1}
				for i, part := range m.Parts {
					at.Cols, _ = part.Shape()
					m.Bias.Parts[i] = quant.Cut(bias, at)
					at.Col += at.Cols
				}
			}
		}
	}
}

// table stores the embeddings as the layer does, if they can be. Either way their deviation is near 1.
func (l layer) table(m *op.Matrix) quant.Matrix {
	layout := l.layouts[0]
	if layout.Code.Dense() || !layout.CanLookUp() {
		return uniform(m.Name, m.Rows, m.Cols, 0, 1.7)
	}
	data, f := quant.RandomRows(layout, m.Rows, m.Cols, 1), layout.Fields(m.Cols)
	for row := range slices.Chunk(data, f.Bytes) {
		quant.F32.Encode(row[f.RowScale:], []float32{f.RowScaleOf(row) * float32(math.Sqrt(float64(m.Cols)))})
	}
	return &stored{layout: layout, rows: m.Rows, cols: m.Cols, data: data}
}

func (l layer) matrix(index, rows, cols int) quant.Matrix {
	m := &stored{layout: l.layouts[index%len(l.layouts)], rows: rows, cols: cols}
	seed := uint64(crc32.ChecksumIEEE([]byte(l.name)))
	m.data = quant.RandomRows(m.layout, rows, cols, seed+uint64(index))
	if l.orders > 0 {
		for _, input := range rand.New(rand.NewPCG(seed, uint64(index%l.orders))).Perm(cols) {
			m.order = append(m.order, int32(input))
		}
	}
	return m
}

// withCacheScales gives each layer and head scales of its own. The smallest clamp the largest values.
func withCacheScales(program *op.Program) {
	for i, o := range program.Ops {
		if attend, ok := o.(op.Attend); ok {
			attend.KeyScales, attend.ValueScales = nil, nil
			for head := range attend.KVHeads {
				step := float32(1 + (attend.Layer+head)%3)
				attend.KeyScales, attend.ValueScales = append(attend.KeyScales, 0.007*step), append(attend.ValueScales, 0.019/step)
			}
			program.Ops[i] = attend
		}
	}
}

// stored is a matrix in memory.
type stored struct {
	layout     quant.Layout
	rows, cols int
	data       []byte
	order      []int32
}

func (m *stored) Layout() quant.Layout    { return m.layout }
func (m *stored) Shape() (rows, cols int) { return m.rows, m.cols }
func (m *stored) Order() []int32          { return m.order }

func (m *stored) Read(dst []byte, s quant.Slice) error {
	if m.data == nil {
		return fmt.Errorf("the test did not expect a read of %+v", s)
	}
	if s.Cols == m.cols {
		copy(dst, m.data[m.layout.Bytes(s.Row, m.cols):])
		return nil
	}
	for i := range s.Rows {
		m.layout.CopyColumns(dst[m.layout.Bytes(i, s.Cols):], m.data[m.layout.Bytes(s.Row+i, m.cols):], m.cols, s)
	}
	return nil
}

// computed returns a bfloat16 matrix of a function's values.
func computed(rows, cols int, value func(row, col int) float32) quant.Matrix {
	m, values := &stored{layout: quant.Layout{Code: quant.BF16}, rows: rows, cols: cols}, make([]float32, rows*cols)
	for i := range values {
		values[i] = value(i/cols, i%cols)
	}
	m.data = make([]byte, 2*len(values))
	quant.BF16.Encode(m.data, values)
	return m
}

func uniform(name string, rows, cols int, mean, spread float32) quant.Matrix {
	hash := noise(name)
	return computed(rows, cols, func(row, col int) float32 { return mean + spread*(float32(hash(row*cols+col))/(1<<31)-1) })
}

// stackText makes up tokens for a stack.
func stackText(name string, length int) []int32 {
	return (&fixture{vocab: stackVocab}).text(name, length)
}
