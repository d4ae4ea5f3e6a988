package cuda

import (
	"fmt"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/quant"
)

// Queue launches kernels of one 16-bit type on a device. It keeps its first
// error and then launches nothing, so a forward pass checks [Queue.Err] once.
type Queue struct {
	device  Device
	card    choose.Card
	dtype   quant.DType
	library Library
	scratch Scratch
	kernels map[kernelName]Kernel
	args    [160]uint64 // spares each launch an allocation
	err     error
	// unfinished, unless it has no rows, is a product whose sums wait in the wide scratch.
	unfinished product
	held       heldProduct
	chain      chain
}

// kernelName is the kernel NAME[_SOURCE][_SIZE][_DTYPE] of a module.
type kernelName struct {
	module, name, source string
	size                 int
	dtype                quant.DType
}

func (n kernelName) String() string {
	name := n.name
	if n.source != "" {
		name += "_" + n.source
	}
	if n.size != 0 {
		name += fmt.Sprint("_", n.size)
	}
	if n.dtype != "" {
		name += "_" + string(n.dtype)
	}
	return name
}

// NewQueue returns a queue that uses only our own kernels.
func NewQueue(device Device, dtype quant.DType, scratch Scratch) *Queue {
	return &Queue{device: device, card: device.Card(), dtype: dtype, scratch: scratch, kernels: map[kernelName]Kernel{}}
}

// UseLibrary gives large products to a library.
func (q *Queue) UseLibrary(library Library) { q.library = library }

// LaunchApart gives each product a launch of its own, which can start on whatever SMs are free.
func (q *Queue) LaunchApart() { q.card.Apart = true }

// Err returns the first error of any launch.
func (q *Queue) Err() error { return q.err }

func launch[Args any](q *Queue, name kernelName, gridX, gridY int, args Args) {
	launchBy(q, Kernel.Launch, name, gridX, gridY, args)
}

func launchBy[Args any](q *Queue, how func(Kernel, int, int, []byte) error, name kernelName, gridX, gridY int, args Args) {
	if q.finish(); q.err != nil {
		return
	}
	kernel, err := q.kernel(name, sizeOf[Args]())
	if err == nil {
		memory := Bytes(q.args[:])[:sizeOf[Args]()]
		View[Args](memory)[0] = args
		err = how(kernel, gridX, gridY, memory)
	}
	if err != nil {
		q.err = fmt.Errorf("kernel %s: %w", name, err)
	}
}

func (q *Queue) kernel(name kernelName, argBytes int) (Kernel, error) {
	if kernel, ok := q.kernels[name]; ok {
		return kernel, nil
	}
	kernel, err := q.device.Kernel(name.module, name.String())
	if err != nil {
		return nil, err
	}
	if kernel.ArgBytes() != argBytes {
		return nil, fmt.Errorf("it takes %d bytes of arguments, and its launcher passes %d", kernel.ArgBytes(), argBytes)
	}
	q.kernels[name] = kernel
	return kernel, nil
}
