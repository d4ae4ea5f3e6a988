package cuda

import (
	"fmt"
	"os"
	"slices"
	"sync/atomic"

	"github.com/dustin/go-humanize"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/quant"
)

// memory is where the plan's allocations landed.
type memory struct {
	image   *plan.Image
	buffers *plan.CUDABuffers
	weights cuda.Ptr
	arena   cuda.Ptr
	// pool is the cache, as plan.LayerCache lays it out.
	pool cuda.Ptr
}

func (m *memory) buffer(offset int64) cuda.Ptr { return m.arena + cuda.Ptr(offset) }
func (m *memory) value(v op.Value) cuda.Ptr    { return m.buffer(m.buffers.Values.Offsets[v.ID]) }
func (m *memory) matrix(w *op.Matrix) cuda.Ptr { return m.weights + cuda.Ptr(m.image.Matrix(w)) }

func (m *memory) vector(v *op.Vector) cuda.Ptr {
	if v == nil {
		return 0
	}
	return m.weights + cuda.Ptr(m.image.Vector(v))
}

func (g *gpu) load(image []*os.File, progress backend.Progress) error {
	// Memory comes first, so that a card that has filled up since the plan fails the load at once.
	if err := g.allocate(); err != nil {
		return fmt.Errorf("allocate the cache and buffers on %s (has another program taken its memory?): %w", g.card.Name, err)
	}
	if g.peers != nil {
		if err := g.join(); err != nil {
			return err
		}
	}
	onCard, err := g.openOffload(image, progress)
	if err != nil {
		return err
	}
	if err := g.placeWeights(image, onCard); err != nil {
		return err
	}
	g.queue = cuda.NewQueue(g.device, g.plan.DType, cuda.Scratch{
		Workspace: cuda.Buffer{At: g.buffer(g.buffers.Workspace), Bytes: plan.CUDAWorkspaceBytes}, Arrivals: g.buffer(g.buffers.SplitArrivals),
		Wide: cuda.Buffer{At: g.buffer(g.buffers.Wide), Bytes: g.buffers.WideBytes}, InputScales: g.buffer(g.buffers.InputScales),
	})
	g.info.RoundsInputs = slices.DeleteFunc([]quant.DType{quant.Int8, quant.E4M3}, func(t quant.DType) bool { return !g.queue.Rounds(t) })
	library := "own matrix products"
	if l, err := g.device.Library(); err == nil {
		library = l.Name()
		g.queue.UseLibrary(l)
	} else {
		g.note("cuBLASLt is not in use (%v), so prompts and large batches are slower. `llmctl doctor` says how to add it.", err)
	}
	if g.peers != nil {
		library += ", " + g.network.Name()
		g.queue.LaunchApart() // under MPS, an exchange that waits for this rank could hold an SM that a chain waits for
	}
	if err := g.lower(); err != nil {
		return err
	}
	if err := g.warmUp(len(image) > 0, progress); err != nil {
		return fmt.Errorf("warm up on %s: %w", g.card.Name, err)
	}
	g.info.Kernels = fmt.Sprintf("%s, %s, %d graphs", g.device.Card().Code, library, len(g.graphs)) + g.offload.describe()
	return g.checkReserve()
}

func (g *gpu) allocate() (err error) {
	if g.buffers, err = plan.PlaceCUDABuffers(g.program, g.plan); err != nil {
		return err
	}
	if g.arena, err = g.device.Alloc(g.buffers.Bytes); err != nil {
		return err
	}
	if bytes := g.plan.PoolBytes(g.program); bytes > 0 {
		if g.pool, err = g.device.Alloc(bytes); err != nil {
			return err
		}
	}
	if err := g.allocateStates(); err != nil {
		return err
	}
	for rope, at := range g.buffers.RoPE {
		if err := g.device.Upload(g.buffer(at.InvFreq), cuda.Bytes(rope.InvFreq)); err != nil {
			return err
		}
	}
	g.flights = make([]flight, g.plan.Split.StepsInFlight())
	for i := range g.flights {
		if g.flights[i], err = g.newFlight(); err != nil {
			return err
		}
	}
	if g.steers, err = g.device.AllocHost(g.buffers.SteerBytes); err != nil {
		return err
	}
	g.frame.attention = make([]attentionWork, len(g.program.Groups))
	g.counted = make([]uint32, plan.CUDAStride(g.program.Logits())/2)
	return nil
}

func (g *gpu) newFlight() (f flight, err error) {
	if f.input, err = g.device.AllocHost(g.buffers.InputBytes); err != nil {
		return f, err
	}
	if f.output, err = g.device.AllocHost(g.buffers.ResultBytes); err != nil {
		return f, err
	}
	f.results = cuda.View[cuda.Result](f.output[plan.CUDATimesBytes:])[:g.plan.MaxQueries]
	f.done, err = g.device.NewEvent()
	return f, err
}

func (g *gpu) placeWeights(image []*os.File, progress backend.Progress) (err error) {
	g.image = plan.PlaceWeights(g.program, g.plan.DType, plan.CUDAPacking{DType: g.plan.DType})
	if len(image) > 0 {
		g.weights, err = g.device.MapWeights(g.image.Bytes, image[0])
		return err
	}
	var pieces []cuda.Piece
	var total int64
	var done atomic.Int64
	for _, p := range g.image.Pieces(cuda.MaxPieceBytes) {
		total += int64(p.Bytes)
		pieces = append(pieces, cuda.Piece{Offset: p.Offset, Bytes: p.Bytes, Read: func(dst []byte) error {
			defer func() { progress(backend.ReadingWeights, done.Add(int64(p.Bytes)), total) }()
			return p.Read(dst)
		}})
	}
	g.weights, err = g.device.LoadWeights(g.image.Bytes, pieces)
	return err
}

// checkReserve compares the card with the plan. It only tells, because another
// program may be the cause, and nothing is allocated from here on.
func (g *gpu) checkReserve() error {
	if layoutOf(g.plan).SharesCard {
		g.note("Some ranks share a card, which serves to test a split and is very slow.")
		return nil
	}
	free, err := g.device.FreeBytes()
	if err != nil {
		return err
	}
	if over := g.plan.Device.FreeBytes - free - g.plan.TotalBytes(); over > 0 {
		g.note("The card has %s less free than planned: another program took it during the load, or the driver needs more than its reserve of %s.",
			humanize.IBytes(uint64(over)), humanize.IBytes(uint64(g.plan.ReserveBytes)))
	}
	return nil
}

func (g *gpu) note(format string, args ...any) {
	g.info.Notes = append(g.info.Notes, fmt.Sprintf(format, args...))
}
