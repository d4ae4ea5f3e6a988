package cpu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/kernels/simd"
)

const (
	// A reader that converts holds a piece on Go's heap, which the plan's reserve covers.
	pieceBytes = 512 << 10
	maxReaders = 16
	// Each request for huge pages waits for every core, one request at a time.
	collapseBytes = 16 * simd.HugePage
)

// seals keep a finished image from changing through any descriptor or new mapping.
const seals = unix.F_SEAL_FUTURE_WRITE | unix.F_SEAL_GROW | unix.F_SEAL_SHRINK | unix.F_SEAL_SEAL

// weights is a program's weight image: a sealed memfd, mapped read-only.
type weights struct {
	*plan.Image
	file   *os.File
	memory *simd.Memory
}

// openWeights maps an earlier back end's image, or else makes one from the checkpoint.
func openWeights(program *op.Program, p *plan.Plan, image []*os.File, progress backend.Progress) (w *weights, err error) {
	w = &weights{Image: plan.PlaceWeights(program, p.DType, plan.PackingFor(plan.CPU))}
	if w.memory, err = simd.Map(w.Bytes); err != nil {
		return nil, err
	}
	if len(image) > 0 {
		err = w.adopt(image)
	} else {
		err = w.fill(min(p.Device.Threads, maxReaders), progress)
	}
	if err != nil {
		return nil, errors.Join(err, w.close())
	}
	return w, nil
}

func (w *weights) adopt(image []*os.File) error {
	stat, err := image[0].Stat()
	if err != nil {
		return fmt.Errorf("examining the weight image: %w", err)
	}
	if len(image) != 1 || stat.Size() != w.Bytes {
		return fmt.Errorf("the weight image is not this model's: it has %d files, the first of %d bytes, in place of one of %d",
			len(image), stat.Size(), w.Bytes)
	}
	if has, err := unix.FcntlInt(image[0].Fd(), unix.F_GET_SEALS, 0); err != nil || has&seals != seals {
		return errors.New("the weight image is not sealed, so it may have changed")
	}
	if w.file, err = duplicate(image[0]); err != nil {
		return err
	}
	return w.mapFile(unix.PROT_READ)
}

func duplicate(image *os.File) (*os.File, error) {
	fd, err := unix.FcntlInt(image.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("duplicating the weight image: %w", err)
	}
	return os.NewFile(uintptr(fd), image.Name()), nil
}

// mapFile replaces the anonymous mapping by the file, which so inherits its alignment.
func (w *weights) mapFile(protection int) error {
	image := w.memory.Bytes
	if _, err := unix.MmapPtr(int(w.file.Fd()), 0, unsafe.Pointer(&image[0]), uintptr(len(image)),
		protection, unix.MAP_SHARED|unix.MAP_FIXED); err != nil {
		return fmt.Errorf("mapping the weights: %w", err)
	}
	_ = unix.Madvise(image, unix.MADV_HUGEPAGE) // only advice
	return nil
}

func (w *weights) fill(readers int, progress backend.Progress) error {
	fd, err := unix.MemfdCreate("llmd-weights", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return fmt.Errorf("creating memory for the weights: %w", err)
	}
	w.file = os.NewFile(uintptr(fd), "llmd-weights")
	if err := w.file.Truncate(w.Bytes); err != nil {
		return fmt.Errorf("sizing the memory for the weights: %w", err)
	}
	if err := w.mapFile(unix.PROT_READ | unix.PROT_WRITE); err != nil {
		return err
	}

	image := w.memory.Bytes
	progress(backend.ReadingWeights, 0, w.Bytes)
	runs := slices.Collect(slices.Chunk(image[:len(image)/simd.HugePage*simd.HugePage], collapseBytes))
	_ = inParallel(readers, len(runs), func(i int) error {
		collapse(runs[i])
		return nil
	})

	var done atomic.Int64
	pieces := w.Pieces(pieceBytes)
	if err := inParallel(readers, len(pieces), func(i int) error {
		if err := pieces[i].Read(image[pieces[i].Offset:][:pieces[i].Bytes]); err != nil {
			return err
		}
		progress(backend.ReadingWeights, done.Add(int64(pieces[i].Bytes)), w.Bytes)
		return nil
	}); err != nil {
		return err
	}
	progress(backend.ReadingWeights, w.Bytes, w.Bytes) // the padding

	if err := unix.Mprotect(image, unix.PROT_READ); err != nil {
		return fmt.Errorf("making the weights read-only: %w", err)
	}
	if _, err := unix.FcntlInt(w.file.Fd(), unix.F_ADD_SEALS, seals); err != nil {
		return fmt.Errorf("sealing the weights: %w", err)
	}
	return nil
}

// collapse asks for huge pages, which most systems give a memfd only on this request.
// Each needs one small page to start from. Small pages serve where it is refused.
func collapse(pages []byte) {
	for at := 0; at < len(pages); at += simd.HugePage {
		pages[at] = 0
	}
	_ = unix.Madvise(pages, unix.MADV_COLLAPSE)
}

// inParallel calls do for each index below n, in about that order, until one fails.
func inParallel(workers, n int, do func(i int) error) error {
	var next atomic.Int64
	group, failed := errgroup.WithContext(context.Background())
	for range workers {
		group.Go(func() error {
			for failed.Err() == nil {
				i := int(next.Add(1)) - 1
				if i >= n {
					break
				}
				if err := do(i); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

func (w *weights) close() error {
	if w.file == nil {
		return w.memory.Close()
	}
	return errors.Join(w.memory.Close(), w.file.Close())
}

// matrix returns m's parts, with neighbouring dense ones as one.
func (w *weights) matrix(m *op.Matrix) (parts []simd.Matrix) {
	for _, placed := range w.Parts(m) {
		if last := len(parts) - 1; last >= 0 && parts[last].Layout.Code.Dense() && placed.Layout.Code.Dense() {
			parts[last].Rows += placed.Rows
			continue
		}
		part := simd.Matrix{Data: w.memory.Bytes[placed.Offset:], Layout: placed.Layout, Rows: placed.Rows, Cols: m.Cols}
		if placed.Order >= 0 {
			part.Order = simd.View[int32](w.memory.Bytes[placed.Order:])[:m.Cols]
		}
		parts = append(parts, part)
	}
	return parts
}

func (w *weights) vector(v *op.Vector) []float32 {
	if v == nil {
		return nil
	}
	return simd.View[float32](w.memory.Bytes[w.Vector(v):])[:v.Len]
}

func (w *weights) norm(n *op.Norm) simd.Norm {
	if n == nil {
		return simd.Norm{}
	}
	return simd.Norm{Scale: w.vector(n.Scale), Eps: n.Eps}
}
