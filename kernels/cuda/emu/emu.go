// Package emu is a [cuda.Device] for tests, which runs the kernels' own source
// on the CPU. It finds mistakes of index, bounds, alignment and barriers; races
// between blocks, and speed, need a card.
package emu

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/cuda"
)

// Device does all work at once, as it is given.
type Device struct {
	// Hopper makes it a card that runs Hopper's own kernels.
	Hopper    bool
	mappings  [][]byte
	image     *os.File
	capturing *graph
}

// Card describes a small card, so that small shapes are split as large ones would be.
func (d *Device) Card() choose.Card {
	if d.Hopper {
		return choose.Card{Name: "emulation", Arch: 90, SMs: 8, SharedBytes: 228 << 10, Hopper: true, Code: "C++"}
	}
	return choose.Card{Name: "emulation", Arch: 89, SMs: 8, SharedBytes: 100 << 10, Code: "C++"}
}

// FreeBytes reports more than any plan asks for.
func (d *Device) FreeBytes() (int64, error) { return 1 << 50, nil }

// AllocHost returns memory that ends at a page that faults, and is touched only when used.
func (d *Device) AllocHost(bytes int) ([]byte, error) {
	page, size := os.Getpagesize(), (bytes+15)/16*16
	room := choose.CeilDiv(size, page) * page
	mapping, err := unix.Mmap(-1, 0, page+room+page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, err
	}
	d.mappings = append(d.mappings, mapping)
	return mapping[page+room-size:][:bytes], unix.Mprotect(mapping[page:page+room], unix.PROT_READ|unix.PROT_WRITE)
}

// Alloc implements [cuda.Device].
func (d *Device) Alloc(bytes int64) (cuda.Ptr, error) {
	host, err := d.AllocHost(int(bytes))
	return cuda.Ptr(uintptr(unsafe.Pointer(unsafe.SliceData(host)))), err
}

// LoadWeights implements [cuda.Device].
func (d *Device) LoadWeights(bytes int64, pieces []cuda.Piece) (cuda.Ptr, error) {
	fd, err := unix.MemfdCreate("weights", unix.MFD_CLOEXEC)
	if err != nil {
		return 0, err
	}
	image := os.NewFile(uintptr(fd), "weights")
	defer func() { _ = image.Close() }()
	if err := image.Truncate(bytes); err != nil {
		return 0, err
	}
	for _, piece := range pieces {
		buffer := make([]byte, piece.Bytes)
		if err := piece.Read(buffer); err != nil {
			return 0, err
		}
		if _, err := image.WriteAt(buffer, piece.Offset); err != nil {
			return 0, err
		}
	}
	return d.MapWeights(bytes, image)
}

// Fill implements [cuda.Device].
func (d *Device) Fill(at cuda.Ptr, pieces []cuda.Piece) error {
	for _, piece := range pieces {
		if err := piece.Read(memory(at+cuda.Ptr(piece.Offset), piece.Bytes)); err != nil {
			return err
		}
	}
	return nil
}

// MapWeights implements [cuda.Device].
func (d *Device) MapWeights(bytes int64, image *os.File) (at cuda.Ptr, err error) {
	if d.image, err = duplicate(image); err != nil {
		return 0, err
	}
	mapping, err := unix.Mmap(int(image.Fd()), 0, int(bytes), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return 0, err
	}
	d.mappings = append(d.mappings, mapping)
	return cuda.Ptr(uintptr(unsafe.Pointer(&mapping[0]))), nil
}

// ExportWeights implements [cuda.Device].
func (d *Device) ExportWeights() (*os.File, error) { return duplicate(d.image) }

func duplicate(file *os.File) (*os.File, error) {
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), file.Name()), nil
}

// Upload implements [cuda.Device].
func (d *Device) Upload(to cuda.Ptr, from []byte) error {
	copy(memory(to, len(from)), from)
	return nil
}

// Download implements [cuda.Device].
func (d *Device) Download(to []byte, from cuda.Ptr) error {
	copy(to, memory(from, len(to)))
	return nil
}

// Zero implements [cuda.Device].
func (d *Device) Zero(at cuda.Ptr, bytes int64) error {
	clear(memory(at, int(bytes)))
	return nil
}

// Library implements [cuda.Device].
func (d *Device) Library() (cuda.Library, error) { return nil, errors.New("it is not emulated") }

// Capture implements [cuda.Device].
func (d *Device) Capture(record func() error) (cuda.Graph, error) {
	g := &graph{}
	d.capturing = g
	defer func() { d.capturing = nil }()
	return g, record()
}

// NewEvent implements [cuda.Device].
func (d *Device) NewEvent() (cuda.Event, error) { return event{}, nil }

// Wait implements [cuda.Device].
func (d *Device) Wait() error { return nil }

// Close implements [cuda.Device].
func (d *Device) Close() (err error) {
	for _, mapping := range d.mappings {
		err = errors.Join(err, unix.Munmap(mapping))
	}
	if d.image != nil {
		err = errors.Join(err, d.image.Close())
	}
	d.mappings, d.image = nil, nil
	return err
}

func memory(at cuda.Ptr, bytes int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, at)), bytes)
}

// do runs work, or adds it to the graph that is being captured.
func (d *Device) do(work func() error) error {
	if g := d.capturing; g != nil {
		g.launches = append(g.launches, work)
		return nil
	}
	return work()
}

type graph struct{ launches []func() error }

func (g *graph) Launch() error {
	for _, launch := range g.launches {
		if err := launch(); err != nil {
			return err
		}
	}
	return nil
}

type event struct{}

func (event) Record() error { return nil }
func (event) Wait() error   { return nil }
