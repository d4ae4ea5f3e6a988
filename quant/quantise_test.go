package quant

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"pgregory.net/rapid"
)

// plainRows is a float32 matrix in memory.
type plainRows struct {
	values []float32
	cols   int
}

func (p plainRows) Layout() Layout          { return Layout{Code: F32} }
func (p plainRows) Shape() (rows, cols int) { return len(p.values) / p.cols, p.cols }

func (p plainRows) Read(dst []byte, s Slice) error {
	for n := range s.Rows {
		F32.Encode(dst[4*n*s.Cols:], p.values[(s.Row+n)*p.cols+s.Col:][:s.Cols])
	}
	return nil
}

func normalRows(rows, cols int, deviation float64, seed uint64) plainRows {
	p, rng := plainRows{make([]float32, rows*cols), cols}, rand.New(rand.NewPCG(seed, 1))
	for i := range p.values {
		p.values[i] = float32(rng.NormFloat64() * deviation)
	}
	return p
}

// restored returns the weights that a quantised matrix stands for.
func restored(t interface{ Fatal(...any) }, m Matrix) []float32 {
	values, err := Floats(m)
	if err != nil {
		t.Fatal(err)
	}
	Hadamard(values, m.Layout().Inputs.Rotate)
	return values
}

func relativeError(got, want []float32) float64 {
	var missed, whole float64
	for i, w := range want {
		missed, whole = missed+math.Pow(float64(got[i])-float64(w), 2), whole+float64(w)*float64(w)
	}
	return math.Sqrt(missed / whole)
}

// noiseOf bounds each scheme's root-mean-square error on normal weights, relative to them.
var noiseOf = map[Scheme]float64{
	SchemeFP12: 0.0018, SchemeInt8: 0.009, SchemeW8A8: 0.009, SchemeFP8: 0.027, SchemeFP6: 0.053,
	SchemeNF4: 0.087, SchemeFP4: 0.083, SchemeInt4: 0.097,
}

func TestSchemesKeepWeightsOfAnySize(t *testing.T) {
	for _, s := range Schemes() {
		for _, deviation := range []float64{1e-12, 0.02, 1e30} {
			m := normalRows(16, 2048, deviation, 1)
			if got := relativeError(restored(t, s.Quantise(m)), m.values); !(got <= noiseOf[s]) {
				t.Errorf("%s at %g: the error is %.4f of the weights, want at most %g", s, deviation, got, noiseOf[s])
			}
		}
	}
}

// coveringRound rounds each group to the nearest of 16 levels, scaled so that they just cover it.
func coveringRound(values []float32, l Layout) []float32 {
	var rounded []float32
	for group := range slices.Chunk(values, l.Group) {
		least, most := min(slices.Min(group), 0), max(slices.Max(group), 0)
		levels := make([]float32, 16)
		for code := range levels {
			switch step := (most - least) / 15; l.Code {
			case Int4:
				levels[code] = (float32(code) - float32(math.Round(float64(-least/step)))) * step
			case Table4:
				levels[code] = l.Table[code] * max(most, -least)
			default:
				levels[code] = l.Code.Value(uint32(code)) * max(most, -least) / 6
			}
		}
		for _, v := range group {
			rounded = append(rounded, slices.MinFunc(levels, func(a, b float32) int {
				return int(math.Copysign(1, float64((a-v)*(a-v)-(b-v)*(b-v))))
			}))
		}
	}
	return rounded
}

func TestTheSearchBeatsPlainRounding(t *testing.T) {
	m := normalRows(16, 2048, 0.02, 2)
	for _, s := range []Scheme{SchemeInt4, SchemeNF4, SchemeFP4} {
		searched := relativeError(restored(t, s.Quantise(m)), m.values)
		plain := relativeError(coveringRound(m.values, s.Layout(m.cols)), m.values)
		t.Logf("%s: %.4f against %.4f", s, searched, plain)
		if searched > 0.96*plain {
			t.Errorf("%s: the search gains too little", s)
		}
	}
}

func TestAwkwardRowsStayClose(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, cols := rapid.SampledFrom(Schemes()).Draw(t, "scheme"), rapid.IntRange(1, 400).Draw(t, "cols")
		m := normalRows(1, cols, rapid.SampledFrom([]float64{0, 1e-6, 1}).Draw(t, "deviation"), rapid.Uint64().Draw(t, "seed"))
		offset := rapid.SampledFrom([]float32{0, 0, -9, 9}).Draw(t, "offset")
		for i := range m.values {
			m.values[i] += offset
		}
		for range rapid.IntRange(0, 3).Draw(t, "outliers") {
			m.values[rapid.IntRange(0, cols-1).Draw(t, "at")] = rapid.SampledFrom([]float32{0, -300, 40}).Draw(t, "outlier")
		}
		largest := largestMagnitude(m.values)
		for i, got := range restored(t, s.Quantise(m)) {
			allowed := 3 * float32(noiseOf[s]) * largest
			if miss := got - m.values[i]; !(max(miss, -miss) <= allowed) || m.values[i] == 0 && got != 0 && s != SchemeW8A8 {
				t.Fatalf("column %d: %g became %g", i, m.values[i], got)
			}
		}
	})
}

func TestRotationSpreadsASharedOffset(t *testing.T) {
	for _, cols := range []int{16, 32, 64, 384} {
		m := normalRows(4, cols, 1, 1)
		for i := range m.values {
			m.values[i] += 9
		}
		if lost := relativeError(restored(t, SchemeW8A8.Quantise(m)), m.values); lost > 0.007 {
			t.Errorf("rows of %d lose %g", cols, lost)
		}
	}
}

func TestRowsQuantiseAlikeInAnySlice(t *testing.T) {
	const rows, cols = 300, 336
	for _, s := range Schemes() {
		m := s.Quantise(normalRows(rows, cols, 1, 3))
		width := int(m.Layout().Bytes(1, cols))
		whole, pieces := make([]byte, rows*width), bytes.Repeat([]byte{0xff}, rows*width)
		var wg sync.WaitGroup
		read := func(dst []byte, row, rows int) {
			if err := m.Read(dst[row*width:][:rows*width], Slice{Row: row, Rows: rows, Cols: cols}); err != nil {
				t.Error(err)
			}
		}
		for row := 0; row < rows; row += 75 {
			wg.Go(func() { read(pieces, row, 75) })
		}
		read(whole, 0, rows)
		if wg.Wait(); !bytes.Equal(whole, pieces) {
			t.Errorf("%s: slices differ from the whole", s)
		}
	}
}

func TestWeightsThatAreNotFiniteAreRefused(t *testing.T) {
	for _, s := range Schemes() {
		for _, bad := range []float64{math.NaN(), math.Inf(-1)} {
			m := normalRows(2, 64, 1, 4)
			m.values[70] = float32(bad)
			if _, err := Floats(s.Quantise(m)); !errors.Is(err, ErrDamaged) {
				t.Errorf("%s with %g: got %v", s, bad, err)
			}
		}
	}
}

func TestSchemesMakeLayoutsThatBackEndsAreTestedOn(t *testing.T) {
	for _, s := range Schemes() {
		if !slices.ContainsFunc(ExampleLayouts(), func(e Example) bool { return e.Layout == s.Layout(4096) }) {
			t.Errorf("%s makes %+v", s, s.Layout(4096))
		}
	}
	for cols, want := range map[int]Inputs{576: {Rotate: 64, Round: Int8}, 48: {Rotate: 16, Round: Int8}, 40: {}} {
		if got := SchemeW8A8.Layout(cols).Inputs; got != want {
			t.Errorf("w8a8 with %d columns: got %+v", cols, got)
		}
	}
}

// BenchmarkQuantise reports one thread's time for the 6.98 billion weights that -q changes in Llama-3.1-8B.
func BenchmarkQuantise(b *testing.B) {
	const rows, cols, weightsOf8B = 256, 4096, 6.98e9
	dense, err := Format{}.Random(BF16).Matrix("bench", rows, cols)
	if err != nil {
		b.Fatal(err)
	}
	for _, s := range Schemes() {
		b.Run(string(s), func(b *testing.B) {
			m := s.Quantise(dense)
			dst := make([]byte, m.Layout().Bytes(rows, cols))
			for b.Loop() {
				if err := m.Read(dst, Slice{Rows: rows, Cols: cols}); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(b.Elapsed().Seconds()/float64(b.N*rows*cols)*weightsOf8B, "thread-s/8B")
		})
	}
}
