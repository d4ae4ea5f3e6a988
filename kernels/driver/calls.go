//go:build cuda

package driver

// The driver calls that gorgonia.org/cu lacks: launch attributes, stream
// capture and pinned memory.

/*
#cgo LDFLAGS: -lcuda
#include <cuda.h>

static CUresult launch(CUfunction function, CUstream stream, int x, int y, int threads, int shared, int overlaps, int together, void* args) {
	CUlaunchAttribute attributes[2];
	int count = 0;
	if (overlaps) attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value.programmaticStreamSerializationAllowed = 1};
	if (together) attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
	CUlaunchConfig config = {x, y, 1, threads, 1, 1, shared, stream, attributes, count};
	return cuLaunchKernelEx(&config, function, &args, NULL);
}
*/
import "C"

import (
	"errors"
	"fmt"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/llmd/llmd/kernels/cuda"
)

func check(result C.CUresult) error {
	if result == C.CUDA_SUCCESS {
		return nil
	}
	var text *C.char
	C.cuGetErrorString(result, &text)
	return fmt.Errorf("CUDA error %d: %s", result, C.GoString(text))
}

func streamHandle(s cu.Stream) C.CUstream { return C.CUstream(unsafe.Pointer(s.C())) }

// handle reads the one field of a cu.Function, which has no accessor.
func (k *kernel) handle() C.CUfunction { return *(*C.CUfunction)(unsafe.Pointer(&k.function)) }

func (k *kernel) allowSharedMemory() error {
	return check(C.cuFuncSetAttribute(k.handle(), C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, C.int(k.sharedBytes)))
}

func (k *kernel) Launch(gridX, gridY int, args []byte) error { return k.launch(gridX, gridY, 0, args) }

func (k *kernel) LaunchTogether(gridX, gridY int, args []byte) error {
	return k.launch(gridX, gridY, 1, args)
}

func (k *kernel) launch(gridX, gridY int, together C.int, args []byte) error {
	var overlaps C.int
	if k.overlaps && !k.device.exchanging {
		overlaps = 1
	}
	k.device.exchanging = false
	return check(C.launch(k.handle(), streamHandle(k.device.stream), C.int(gridX), C.int(gridY), C.int(k.threads), C.int(k.sharedBytes), overlaps, together, unsafe.Pointer(&args[0])))
}

type graph struct {
	exec   C.CUgraphExec
	stream C.CUstream
}

func (d *device) Capture(record func() error) (cuda.Graph, error) {
	stream := streamHandle(d.stream)
	if err := check(C.cuStreamBeginCapture(stream, C.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)); err != nil {
		return nil, err
	}
	var captured C.CUgraph
	err := errors.Join(record(), check(C.cuStreamEndCapture(stream, &captured)))
	if captured != nil {
		defer C.cuGraphDestroy(captured)
	}
	if err != nil {
		return nil, err
	}
	var exec C.CUgraphExec
	if err := check(C.cuGraphInstantiateWithFlags(&exec, captured, 0)); err != nil {
		return nil, err
	}
	d.onClose(func() error { return check(C.cuGraphExecDestroy(exec)) })
	return &graph{exec, stream}, nil
}

func (g *graph) Launch() error { return check(C.cuGraphLaunch(g.exec, g.stream)) }

func allocPinned(bytes int) ([]byte, error) {
	var at unsafe.Pointer
	if err := check(C.cuMemHostAlloc(&at, C.size_t(bytes), 0)); err != nil {
		return nil, fmt.Errorf("pin %d bytes of host memory: %w", bytes, err)
	}
	return unsafe.Slice((*byte)(at), bytes), nil
}
