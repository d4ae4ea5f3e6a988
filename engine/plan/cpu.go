package plan

import (
	"fmt"
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/cores"
	"github.com/llmd/llmd/kernels/tiles"
	"github.com/llmd/llmd/quant"
)

const (
	maxCPUHeadDim = 512

	// cpuReserve covers the executable, the Go heap and the rounding of mappings to huge pages.
	cpuReserve          = 40 << 20
	cpuReservePerThread = 64 << 10

	// cpuScratchBytes is the least that a thread's kernels need.
	cpuScratchBytes = 320 << 10

	// cpuExactBytes of a matrix at a time give every thread a share to read and to multiply.
	cpuExactBytes = 8 << 20
)

// Region is a part of the CPU back end's arena.
type Region struct{ Offset, Bytes int64 }

// taker returns a function that places regions one after another, and counts their bytes in used.
func taker(used *int64) func(count int, bytesEach int64) Region {
	return func(count int, bytesEach int64) Region {
		r := Region{Offset: *used, Bytes: int64(count) * bytesEach}
		*used += aligned(r.Bytes)
		return r
	}
}

// CPUArena places all that the CPU back end holds beside its weights and cache.
type CPUArena struct {
	// Values starts the arena, and holds the activations in float32.
	Values Values
	// Angles holds, for each RoPE, the cosines and sines of a step's positions.
	Angles map[*op.RoPE]Region
	// Partials holds attention over each block of a context that threads share out.
	Partials Region
	// Staging holds the inputs of one product, and Exact some rows of an exact matrix.
	Staging, Exact Region
	Experts        CPUExperts
	// Exchange holds what other ranks send in one collective.
	Exchange Region
	// Scratch has an equal part for each thread.
	Scratch Region
	// Tables has TableLen page numbers for each slot of each group.
	Tables   Region
	TableLen int
	// Counts has a uint16 for each slot and token, and Biases has step.MaxBiases for each slot.
	Counts, Biases Region
	// Masks and LateBiases have room for a step.Steer in each slot.
	Masks, LateBiases Region
	Bytes             int64
}

// PlaceCPUArena lays out the arena from p's limits and threads.
func PlaceCPUArena(program *op.Program, p *Plan) (CPUArena, error) {
	if p.Device.Threads < 1 || p.Device.Threads > cores.Max {
		return CPUArena{}, fmt.Errorf("cannot compute on %d CPU threads: set LLMD_CPU_THREADS to a number from 1 to %d",
			p.Device.Threads, cores.Max)
	}
	a := CPUArena{
		Values:   PlaceValues(program, func(v op.Value) int64 { return 4 * int64(p.Rows(v)) * int64(v.Width) }),
		Angles:   map[*op.RoPE]Region{},
		TableLen: (p.MaxModelLen + step.PageSize - 1) / step.PageSize,
	}
	a.Bytes = a.Values.Bytes
	take := taker(&a.Bytes)

	var partialBytes int64
	for _, o := range program.Ops {
		attend, ok := o.(op.Attend)
		if !ok {
			continue
		}
		if attend.HeadDim > maxCPUHeadDim {
			return CPUArena{}, fmt.Errorf("the model's head size is %d, and the CPU kernels serve at most %d", attend.HeadDim, maxCPUHeadDim)
		}
		if _, placed := a.Angles[attend.RoPE]; !placed && attend.RoPE != nil {
			a.Angles[attend.RoPE] = take(p.MaxStepTokens, 4*int64(attend.HeadDim))
		}
		// A head's sums fill whole cache lines, and one more holds its softmax terms.
		partialBytes = max(partialBytes, int64(attend.Heads)*int64((attend.HeadDim+15)/16+1)*64)
	}
	const blockPositions = 64
	a.Partials = take((p.MaxModelLen+blockPositions-1)/blockPositions, partialBytes)

	staging, exact := cpuStagingBytes(program, p)
	a.Staging, a.Exact = take(1, staging), take(1, exact)
	a.Experts = placeCPUExperts(program.Ops, p.MaxStepTokens, p.DType, take)
	a.Exchange = take(1, cpuExchangeBytes(program, p))

	// A thread holds a panel of weights, a tile of attention or two rows of logits.
	vocab := int64(program.Logits().Width)
	a.Scratch = take(p.Device.Threads, aligned(max(cpuScratchBytes, 8*vocab+32<<10)))
	a.Tables = take(len(p.Tables)*p.MaxSeqs, 4*int64(a.TableLen))
	a.Counts = take(p.MaxSeqs, 2*vocab)
	a.Biases = take(p.MaxSeqs, 8*step.MaxBiases)
	a.Masks, a.LateBiases = take(p.MaxSeqs, 4*int64(step.MaskWords(int(vocab)))), take(p.MaxSeqs, 8*step.MaxBiases)
	return a, nil
}

func cpuStagingBytes(program *op.Program, p *Plan) (staging, exact int64) {
	for _, o := range program.Ops {
		if linear, ok := o.(op.Linear); ok {
			staging = max(staging, int64(p.Rows(linear.In))*cpuInputBytes(linear.Weight))
			exact = max(exact, cpuExactRoom(linear.Weight, p.DType))
		}
	}
	return staging, exact
}

// cpuInputBytes returns the room for one row of a product's prepared inputs.
func cpuInputBytes(w *op.Matrix) (bytes int64) {
	for _, part := range w.Parts {
		bytes = max(bytes, int64(tiles.InputBytes(part.Layout(), w.Cols)))
	}
	if w.Exact != nil {
		bytes = max(bytes, int64(tiles.InputBytes(quant.Layout{Code: quant.BF16}, w.Cols)))
	}
	return bytes
}

func cpuExactRoom(w *op.Matrix, dtype quant.DType) int64 {
	if w.Exact == nil {
		return 0
	}
	row := int64(w.Cols * dtype.Size())
	return max(row, min(cpuExactBytes, int64(w.Rows)*row))
}

func cpuExchangeBytes(program *op.Program, p *Plan) (bytes int64) {
	for _, o := range program.Ops {
		switch o := o.(type) {
		case op.AllReduce: // one rank's terms, and the sums so far
			bytes = max(bytes, 2*4*int64(p.Rows(o.In))*int64(o.In.Width))
		case op.AllGather:
			bytes = max(bytes, 4*int64(p.Rows(o.In))*int64(slices.Max(o.Widths)))
		}
	}
	return bytes
}

func cpuNeeds(program *op.Program, p *Plan) (buffers, reserve int64, err error) {
	arena, err := PlaceCPUArena(program, p)
	return arena.Bytes, cpuReserve + cpuReservePerThread*int64(p.Device.Threads), err
}

// HostThreads returns the number of threads that a CPU worker should compute on.
func HostThreads() (int, error) { return cores.Threads() }

func cpuPacking() Packing { return tiles.Packing{} }
