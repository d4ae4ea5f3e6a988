package quant

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestNearestKeepsValuesAndBreaksTiesToEven(t *testing.T) {
	for code, largest := range map[DType]float32{E2M1: 6, E3M2: 28, E4M3: 448, E5M2: 57344, E4M7: 510} {
		if code.Max() != largest {
			t.Errorf("%s reaches %g, want %g", code, code.Max(), largest)
		}
		check := func(x float32, want uint32) {
			t.Helper()
			if got, negative := code.Nearest(x), code.Nearest(-x); got != want || negative != want|1<<(code.Bits()-1) {
				t.Fatalf("%s: ±%g gives %#x and %#x, want %#x", code, x, got, negative, want)
			}
		}
		var c uint32
		for ; code.Value(c) < largest; c++ {
			middle := (code.Value(c) + code.Value(c+1)) / 2
			check(code.Value(c), c)
			check(math.Nextafter32(middle, 0), c)
			check(middle, c+c&1)
			check(math.Nextafter32(middle, largest), c+1)
		}
		for _, x := range []float32{largest, 1.2 * largest, 1e38, float32(math.Inf(1))} {
			check(x, c)
		}
		if nan := code.Value(code.Nearest(float32(math.NaN()))); (nan != nan) != (code.Bits() == 8) {
			t.Errorf("%s turns NaN into %g", code, nan)
		}
	}
}

func TestHadamardIsSylvestersMatrixBetweenSigns(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for run := 16; run <= 128; run *= 2 {
		x := make([]float32, 3*run)
		for i := range x {
			x[i] = float32(rng.NormFloat64())
		}
		got := slices.Clone(x)
		Hadamard(got, run)
		for i := range x {
			var want float64
			for j, v := range x[i/run*run:][:run] {
				want += float64(v*hadamardSigns[j]*hadamardSigns[i%run]) * float64(1-bits.OnesCount(uint(i&j))%2*2) / math.Sqrt(float64(run))
			}
			if math.Abs(float64(got[i])-want) > 1e-5 {
				t.Fatalf("run %d: value %d is %g, want %g", run, i, got[i], want)
			}
		}
	}
}

func TestRoundingInputs(t *testing.T) {
	for _, c := range []struct {
		in      Inputs
		x, want []float32
	}{
		{Inputs{Round: Int8}, []float32{-254, 1, 3, 5.1}, []float32{-254, 0, 4, 6}},
		{Inputs{Round: Int8, Scale: 1}, []float32{-300, 300, 2.5}, []float32{-127, 127, 2}},
		{Inputs{Round: E4M3}, []float32{896, 34, -38}, []float32{896, 32, -40}},
		{Inputs{Round: E4M3, Scale: 0.5}, []float32{1000, 17}, []float32{224, 16}},
		{Inputs{Round: Int8}, []float32{0, 0}, []float32{0, 0}},
	} {
		got := slices.Clone(c.x)
		if c.in.Apply(got, false); !slices.Equal(got, c.x) {
			t.Errorf("%+v: a device that does not round got %v", c.in, got)
		}
		if c.in.Apply(got, true); !slices.Equal(got, c.want) {
			t.Errorf("%+v: got %v, want %v", c.in, got, c.want)
		}
	}
}

func TestRandomRowsHaveUnitLength(t *testing.T) {
	const rows, cols = 8, 200
	for _, example := range append(ExampleLayouts(), Example{"dense", Layout{Code: BF16}}) {
		values := make([]float32, rows*cols)
		example.Decode(values, RandomRows(example.Layout, rows, cols, 1), cols)
		var squares float32
		for _, w := range values {
			squares += w * w / rows
		}
		if !(squares > 0.6 && squares < 1.5) {
			t.Errorf("%s: a row's squares sum to %g", example.Name, squares)
		}
	}
}
