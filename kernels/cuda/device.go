// Package cuda holds the CUDA kernels, each beside its typed launcher. It needs
// no CUDA to build: a [Device] is a real card (kernels/driver) or the CPU
// emulation that tests use (emu).
package cuda

import (
	"embed"
	"os"
	"unsafe"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/quant"
)

// Sources holds the kernels' source, for the emulation to compile.
//
//go:embed *.cu *.cuh
var Sources embed.FS

// Ptr is an address on the device.
type Ptr uint64

// Device is a GPU with one stream, on which work runs in the order it was given.
// The goroutine that opened it makes every call.
type Device interface {
	Card() choose.Card
	// FreeBytes returns the memory that no program holds.
	FreeBytes() (int64, error)
	// Alloc returns zeroed memory, and AllocHost memory that copies need not wait for.
	Alloc(bytes int64) (Ptr, error)
	AllocHost(bytes int) ([]byte, error)
	// LoadWeights returns read-only memory filled from pieces, which it reads concurrently.
	LoadWeights(bytes int64, pieces []Piece) (Ptr, error)
	// Fill waits for all work, and then fills other memory from pieces likewise.
	Fill(at Ptr, pieces []Piece) error
	// ExportWeights returns a file that keeps the weights alive, and which MapWeights maps in any process.
	ExportWeights() (*os.File, error)
	MapWeights(bytes int64, image *os.File) (Ptr, error)

	Upload(to Ptr, from []byte) error
	Download(to []byte, from Ptr) error
	Zero(at Ptr, bytes int64) error
	// Kernel loads a kernel of the module that MODULE.cu builds.
	Kernel(module, name string) (Kernel, error)
	// Library returns cuBLASLt, or says why it is not there.
	Library() (Library, error)
	// Network returns NCCL, or says why it is not there. It is called at most once.
	Network(layout Layout) (Network, error)
	// Capture records the launches that record makes, and runs none.
	Capture(record func() error) (Graph, error)
	NewEvent() (Event, error)
	// Wait returns when all work is done.
	Wait() error
	// Close frees all that the device gave out.
	Close() error
}

// MaxPieceBytes bounds a [Piece].
const MaxPieceBytes = 8 << 20

// Piece is a part of the weights.
type Piece struct {
	Offset int64
	Bytes  int
	Read   func(dst []byte) error
}

// Kernel is a loaded kernel, which takes one struct of arguments.
type Kernel interface {
	ArgBytes() int
	Launch(gridX, gridY int, args []byte) error
	// LaunchTogether also promises that all blocks are resident at once, so they may wait for each other.
	LaunchTogether(gridX, gridY int, args []byte) error
}

// Library is cuBLASLt.
type Library interface {
	Name() string
	Multiply(m Multiply, workspace Buffer) error
	// ScalesRows reports whether an E4M3 product may have XScales and WScales.
	ScalesRows() bool
}

// Multiply is Y = X[Rows, K] * W[N, K]^T, or with Add, Y plus that. X and W have the
// type In, of which Int8 is signed here. Strides count values.
type Multiply struct {
	Y, X, W                      Ptr
	In, Out                      quant.DType
	Rows, N, K, WStride, YStride int
	Add                          bool
	// XScales and WScales are both zero, or hold an fp32 factor for each row of X and of W.
	XScales, WScales Ptr
}

// Int32 is the type of the sums of an Int8 product.
const Int32 quant.DType = "int32"

// Buffer is a run of device memory.
type Buffer struct {
	At    Ptr
	Bytes int64
}

// Graph is captured work.
type Graph interface {
	Launch() error
}

// Event marks a point in the stream.
type Event interface {
	Record() error
	// Wait sleeps until the work before the last Record is done.
	Wait() error
}

// Bytes returns the memory of values, which hold no pointers.
func Bytes[T any](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*sizeOf[T]())
}

// View returns as many values as fit in memory, which is aligned for them.
func View[T any](memory []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(memory))), len(memory)/sizeOf[T]())
}

func sizeOf[T any]() int {
	var value T
	return int(unsafe.Sizeof(value))
}
