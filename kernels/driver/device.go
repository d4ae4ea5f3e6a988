//go:build cuda

// Package driver is a [cuda.Device] on a real card. It links libcuda, and a
// program that imports it exits at start where the driver does not work.
package driver

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
)

const (
	oldestArch = 80
	// geForceSharedBytes is an SM's shared memory on a 3090, 4090 or 5090.
	geForceSharedBytes = 100 << 10
)

type device struct {
	card    choose.Card
	handle  cu.Device
	context cu.CUContext
	stream  cu.Stream
	// ptxArch is nonzero where the kernels run from that architecture's PTX.
	ptxArch  int
	modules  map[string]cu.Module
	library  func() (*cublasLt, error)
	image    image
	readers  [maxReaders]reader
	cleanups []func() error
	network  *nccl
	// exchanging is true from a call of NCCL until our next kernel, which must not start early:
	// NCCL's kernels never ask for that, and in a graph they may be followed by nodes of other kinds.
	exchanging bool
}

// Open opens the first visible card, and ties the goroutine to its thread until Close.
func Open() (cuda.Device, error) {
	runtime.LockOSThread()
	d := &device{modules: map[string]cu.Module{}}
	if err := d.open(); err != nil {
		return nil, errors.Join(fmt.Errorf("open the GPU: %w", err), d.Close())
	}
	return d, nil
}

func (d *device) open() (err error) {
	if d.handle, err = cu.GetDevice(0); err != nil {
		return err
	}
	if err := d.describe(); err != nil {
		return err
	}
	if d.context, err = d.handle.RetainPrimaryCtx(); err != nil {
		return err
	}
	d.onClose(d.handle.ReleasePrimaryCtx)
	if err := cu.SetCurrentContext(d.context); err != nil {
		return err
	}
	if d.stream, err = cu.MakeStream(cu.NonBlocking); err != nil {
		return err
	}
	d.onClose(d.stream.Destroy)
	d.onClose(d.closeReaders)
	d.startLibrary()
	// Any module shows whether the build has machine code for this card, which Card must know.
	_, err = d.module("exchange")
	return err
}

func (d *device) describe() error {
	name, err := d.handle.Name()
	if err != nil {
		return err
	}
	const cooperativeLaunch = 95 // CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH
	values, err := d.handle.Attributes(cu.ComputeCapabilityMajor, cu.ComputeCapabilityMinor, cu.MultiprocessorCount, cu.MaxSharedMemoryPerMultiprocessor, cooperativeLaunch)
	if err != nil {
		return err
	}
	d.card = choose.Card{Name: name, Arch: 10*values[0] + values[1], SMs: values[2], SharedBytes: values[3], Apart: values[4] == 0}
	if d.card.Arch < oldestArch {
		return fmt.Errorf("%s has compute capability %d.%d, and llmd needs 8.0 or later", name, values[0], values[1])
	}
	switch forced := os.Getenv("LLMD_CUDA_ARCH"); {
	case forced == "":
	case forced == "80":
		d.ptxArch = 80
	case forced == "89" && d.card.Arch >= 89:
		d.ptxArch = 89
	default:
		return fmt.Errorf("LLMD_CUDA_ARCH is %q; it may be 80, or 89 on a card at least that new", forced)
	}
	if d.ptxArch != 0 {
		d.card.Arch, d.card.SharedBytes = d.ptxArch, geForceSharedBytes
	}
	return nil
}

func (d *device) Card() choose.Card {
	card := d.card
	card.Hopper = card.Arch == 90 && d.ptxArch == 0
	card.Code = fmt.Sprint("machine code for sm_", card.Arch)
	if d.ptxArch != 0 {
		card.Code = fmt.Sprint("PTX for compute_", d.ptxArch)
	}
	return card
}

func (d *device) FreeBytes() (int64, error) {
	free, _, err := cu.MemInfo()
	return free, err
}

func (d *device) Alloc(bytes int64) (cuda.Ptr, error) {
	at, err := cu.MemAlloc(bytes)
	if err != nil {
		return 0, err
	}
	d.onClose(func() error { return cu.MemFree(at) })
	return cuda.Ptr(at), d.Zero(cuda.Ptr(at), bytes)
}

func (d *device) AllocHost(bytes int) ([]byte, error) {
	memory, err := allocPinned(bytes)
	if err == nil {
		d.onClose(func() error { return cu.MemFreeHost(address(memory)) })
	}
	return memory, err
}

func (d *device) Upload(to cuda.Ptr, from []byte) error {
	return cu.MemcpyHtoDAsync(cu.DevicePtr(to), address(from), int64(len(from)), d.stream)
}

func (d *device) Download(to []byte, from cuda.Ptr) error {
	return cu.MemcpyDtoHAsync(address(to), cu.DevicePtr(from), int64(len(to)), d.stream)
}

func (d *device) Zero(at cuda.Ptr, bytes int64) error {
	return cu.MemsetD8Async(cu.DevicePtr(at), 0, bytes, d.stream)
}

func (d *device) Wait() error { return d.stream.Synchronize() }

type event struct {
	event  cu.Event
	stream cu.Stream
}

func (d *device) NewEvent() (cuda.Event, error) {
	e, err := cu.MakeEvent(cu.BlockingSyncEvent | cu.DisableTiming)
	if err != nil {
		return nil, err
	}
	d.onClose(func() error { return cu.DestroyEvent(&e) })
	return &event{e, d.stream}, nil
}

func (e *event) Record() error { return e.event.Record(e.stream) }
func (e *event) Wait() error   { return e.event.Synchronize() }

func (d *device) onClose(cleanup func() error) { d.cleanups = append(d.cleanups, cleanup) }

// Close returns only the first error, since after a fault every call has the same one.
func (d *device) Close() (err error) {
	defer runtime.UnlockOSThread()
	if d.network != nil {
		d.network.Abort() // or the stream could wait for ever
	}
	if d.stream.C() != nil {
		err = d.Wait()
	}
	for _, cleanup := range slices.Backward(d.cleanups) {
		if failed := cleanup(); err == nil {
			err = failed
		}
	}
	d.cleanups = nil
	return err
}

// onThread runs work with the context, from a goroutine other than the owner's.
func (d *device) onThread(work func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cu.SetCurrentContext(d.context); err != nil {
		return err
	}
	return work()
}

func address(memory []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(memory)) }
