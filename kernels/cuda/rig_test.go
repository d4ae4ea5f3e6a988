package cuda_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/cuda/cudatest"
	"github.com/llmd/llmd/quant"
)

var nan = float32(math.NaN())

// rig is a device with the means to fill it and to check what it computes.
type rig struct {
	testing.TB
	*cuda.Queue
	device  cuda.Device
	scratch cuda.Scratch
	dtype   quant.DType
	rand    *rand.Rand
}

func newRig(t testing.TB, dtype quant.DType) *rig { return rigOn(t, cudatest.Device(t), dtype) }

func rigOn(t testing.TB, device cuda.Device, dtype quant.DType) *rig {
	r := &rig{TB: t, device: device, dtype: dtype, rand: rand.New(rand.NewPCG(1, 2))}
	buffer := func(bytes int64) cuda.Buffer { return cuda.Buffer{At: r.alloc(bytes), Bytes: bytes} }
	r.scratch = cuda.Scratch{
		Workspace: buffer(choose.MaxSplitBlocks * choose.SplitBytes), Arrivals: r.alloc(4 * choose.MaxSplitBlocks),
		Wide: buffer(512 << 20), InputScales: r.alloc(4 * 4096),
	}
	r.Queue = cuda.NewQueue(r.device, dtype, r.scratch)
	return r
}

// eachType runs a test in both 16-bit types.
func eachType(t *testing.T, test func(r *rig)) {
	for _, dtype := range []quant.DType{quant.BF16, quant.F16} {
		t.Run(string(dtype), func(t *testing.T) { test(newRig(t, dtype)) })
	}
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// random returns normal values that the rig's type holds exactly.
func (r *rig) random(n int, scale float64) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = r.dtype.Round(float32(r.rand.NormFloat64() * scale))
	}
	return values
}

func (r *rig) alloc(bytes int64) cuda.Ptr {
	at, err := r.device.Alloc(bytes)
	r.must(err)
	return at
}

func put[T any](r *rig, values []T) cuda.Ptr {
	if len(values) == 0 {
		return 0
	}
	at := r.alloc(int64(len(cuda.Bytes(values))))
	r.must(r.device.Upload(at, cuda.Bytes(values)))
	return at
}

func get[T any](r *rig, at cuda.Ptr, n int) []T {
	r.Helper()
	values := make([]T, n)
	r.must(r.Err())
	r.must(r.device.Download(cuda.Bytes(values), at))
	r.must(r.device.Wait())
	return values
}

func (r *rig) encode(values []float32) []byte {
	encoded := make([]byte, 2*len(values))
	r.dtype.Encode(encoded, values)
	return encoded
}

func (r *rig) putHalves(values []float32) cuda.Ptr { return put(r, r.encode(values)) }

// poisoned returns 16-bit memory in which any value that a kernel skips shows.
func (r *rig) poisoned(n int) cuda.Ptr { return r.putHalves(slices.Repeat([]float32{nan}, n)) }

func (r *rig) getHalves(at cuda.Ptr, n int) []float32 {
	r.Helper()
	values := make([]float32, n)
	r.dtype.Decode(values, get[byte](r, at, 2*n))
	return values
}

// rounding is the relative error of one rounding to the rig's type.
func (r *rig) rounding() float64 {
	if r.dtype == quant.BF16 {
		return 0x1p-8
	}
	return 0x1p-11
}

// near checks each value to a tolerance relative to itself plus the typical
// value. Where want is NaN, so must got be.
func (r *rig) near(what any, got, want []float32, tolerance float64) {
	r.Helper()
	var squares, count float64
	for _, w := range want {
		if w == w {
			squares, count = squares+float64(w)*float64(w), count+1
		}
	}
	typical := math.Sqrt(squares / count)
	for i, w := range want {
		bothNaN := w != w && got[i] != got[i]
		if within := math.Abs(float64(got[i]-w)) <= tolerance*(math.Abs(float64(w))+typical); !within && !bothNaN {
			r.Errorf("%+v: value %d of %d is %g, want %g", what, i, len(want), got[i], w)
			return
		}
	}
}
