package quant

import (
	"hash/crc32"
	"math/rand/v2"
	"strings"
	"sync"
)

const (
	// patternValues is a power of two, so an odd stride starts that many rows at different places.
	patternValues = 1 << 20
	rowStride     = 648_059
	// randomDeviation is what transformers initialises these models with.
	randomDeviation = 0.02
	sampleRows      = 64
	// Tables have their own noise, or a head would hold many rows of the embeddings.
	matrixSeed, tableSeed = 1, 2
)

// Random returns a source that makes up any weight in this format, for benchmarks.
// Dense ones have type t. Rows are copied from a little noise, so reading costs no
// more than memory does.
func (f Format) Random(t DType) Source {
	r := &random{checkpoint: newCheckpoint("", f), one: make([]byte, t.Size()), samples: map[sampleKey]func() []byte{}}
	r.madeUp, r.headersOnly = t, true
	t.Encode(r.one, []float32{1})
	r.noise = map[uint64]func() []byte{matrixSeed: noise(t, matrixSeed), tableSeed: noise(t, tableSeed)}
	return r
}

// noise is made at its first use, since planning reads nothing.
func noise(t DType, seed uint64) func() []byte {
	return sync.OnceValue(func() []byte {
		values, rng := make([]float32, patternValues), rand.New(rand.NewPCG(seed, 2))
		for i := range values {
			values[i] = float32(rng.NormFloat64() * randomDeviation)
		}
		pattern := make([]byte, len(values)*t.Size())
		t.Encode(pattern, values)
		return pattern
	})
}

// random takes its layouts from a checkpoint that has whatever tensors the format asks for.
type random struct {
	*checkpoint
	noise   map[uint64]func() []byte // by seed
	one     []byte
	samples map[sampleKey]func() []byte
}

type sampleKey struct {
	Layout
	cols int
	seed uint64
}

func (r *random) Matrix(module string, rows, cols int) (Matrix, error) {
	if r.format.method == nil {
		return r.dense(matrixSeed, module, rows, cols), nil
	}
	if quantises, err := r.format.method.quantises(module); err != nil {
		return nil, err
	} else if !quantises {
		return r.dense(matrixSeed, module, rows, cols), nil
	}
	p, err := r.packed(module, rows, cols)
	if err != nil {
		return nil, err
	}
	return r.sample(matrixSeed, module, p), nil
}

func (r *random) sample(seed uint64, module string, p *packed) Matrix {
	key := sampleKey{p.layout, p.cols, seed}
	if r.samples[key] == nil {
		r.samples[key] = sync.OnceValue(func() []byte { return RandomRows(key.Layout, sampleRows, p.cols, seed) })
	}
	return sampled{p, r.samples[key], uint64(crc32.ChecksumIEEE([]byte(module)))}
}

func (r *random) Table(module string, rows, cols int) (Matrix, error) {
	return r.dense(tableSeed, module, rows, cols), nil
}

func (r *random) dense(seed uint64, module string, rows, cols int) Matrix {
	return tiled{r.noise[seed], r.madeUp, int(crc32.ChecksumIEEE([]byte(module))), rows, cols}
}

func (r *random) Vector(name string, shape ...int) (Matrix, error) {
	length := valuesIn(shape)
	if strings.HasSuffix(name, ".bias") {
		return r.dense(matrixSeed, name, 1, length), nil
	}
	return tiled{func() []byte { return r.one }, r.madeUp, 0, 1, length}, nil
}

// sampled is a packed matrix whose rows are drawn from a few random ones.
type sampled struct {
	*packed
	samples func() []byte
	seed    uint64
}

func (m sampled) Read(dst []byte, s Slice) error {
	if err := m.checkSlice(dst, s); err != nil || s.Cols == 0 {
		return err
	}
	l, samples := m.layout, m.samples()
	for i := range s.Rows {
		pick := rand.NewPCG(m.seed, uint64(s.Row+i)).Uint64() % sampleRows
		l.CopyColumns(dst[l.Bytes(i, s.Cols):], samples[l.Bytes(int(pick), m.cols):], m.cols, s)
	}
	return nil
}

// tiled is a matrix whose rows are stretches of an endlessly repeated pattern.
type tiled struct {
	pattern           func() []byte
	code              DType
	first, rows, cols int
}

func (t tiled) Layout() Layout          { return Layout{Code: t.code} }
func (t tiled) Shape() (rows, cols int) { return t.rows, t.cols }

func (t tiled) Read(dst []byte, s Slice) error {
	if err := checkRead(t, dst, s); err != nil {
		return err
	}
	pattern, size := t.pattern(), t.code.Size()
	for i := range s.Rows {
		row := dst[i*s.Cols*size:][:s.Cols*size]
		at := (t.first + (s.Row+i)*rowStride + s.Col) * size % len(pattern)
		for ; len(row) > 0; at = 0 {
			row = row[copy(row, pattern[at:]):]
		}
	}
	return nil
}
