package plan

import (
	"fmt"
	"slices"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/choose"
	"github.com/llmd/llmd/kernels/pack"
	"github.com/llmd/llmd/quant"
)

// Sizes that the CUDA back end is built around.
const (
	// CUDAWorkspaceBytes serves split products, and is what NVIDIA recommends for cuBLASLt on Hopper.
	CUDAWorkspaceBytes = choose.MaxSplitBlocks * choose.SplitBytes
	// CUDAPatches is the number of words of state that one upload can change.
	CUDAPatches = 1 << 16
	// CUDATimesBytes is the room before a step's results for when it began and ended.
	CUDATimesBytes = 16
	// CUDAProbeBytes is the room in which ranks try their links.
	CUDAProbeBytes = 4 << 20

	// cudaReserve covers the context, kernels, graphs and cuBLASLt.
	cudaReserve = 1 << 30
	// ncclReserve covers one communicator. Over NVLink it opens many more channels.
	ncclReserve, ncclFabricReserve = 512 << 20, 1536 << 20
	// Upper bounds on what a step uploads for each row, query and item of work,
	// and downloads for each query.
	rowBytes, queryBytes, workBytes, resultBytes = 16, 64, 48, 192
	// steerBytes bounds what a steered draw uploads beside its mask and its biases.
	steerBytes = 128
)

// CUDABuffers places all that a CUDA worker holds beside weights and cache in
// one allocation. Its int64 fields are offsets into it.
type CUDABuffers struct {
	// Values starts at offset 0.
	Values Values
	// Tables has one [slot][TableLen] of page ids for each of the plan's.
	Tables   []int64
	TableLen int
	// LastTokens, Counts and Biases are the sampler's, by slot. With Tables they
	// are the state that a step patches, which starts at State.
	State, LastTokens, Counts, Biases int64
	// RoPE holds each rotation's frequencies, and its angles for the step's rows.
	RoPE map[*op.RoPE]struct{ InvFreq, Angles int64 }
	// Shares and Arrivals are for split attention.
	Shares, Arrivals int64
	// Delta is the scratch memory of the delta rule.
	Delta int64
	// Prepared, Wide, InputScales and SplitArrivals are for products; see cuda.Linear and cuda.Scratch.
	Prepared, Wide, InputScales, SplitArrivals int64
	WideBytes                                  int64
	Experts                                    CUDAExperts
	// CacheScales holds the checkpoint's scales for the layer that writes a value.
	CacheScales map[op.Value]int64
	// Places holds pack.Places for each part of a matrix that has an order.
	Places map[*op.Matrix][]int64
	// RowScales holds the scales of a matrix whose inputs are rounded, side by side.
	RowScales map[*op.Matrix]int64
	// Input and Results cross to and from the host once a step.
	Input, Results, Workspace int64
	// Steers crosses once more, in a step that has any.
	Steers int64
	// Surveys is the sampler's workspace, by query.
	Surveys int64
	// Staging takes what ranks gather, and a rank's share of a sum before it is narrowed.
	Staging int64
	// Starts holds the first column of each rank in a gathered value.
	Starts map[op.Value]int64

	InputBytes, ResultBytes, SteerBytes int
	// Heads is the shape of each group's layers, or zero where a stage has none.
	Heads []choose.Heads
	Bytes int64
}

// CUDAStride returns the distance between a value's rows, which vector accesses need aligned.
func CUDAStride(v op.Value) int { return (v.Width + 7) / 8 * 8 }

// PlaceCUDABuffers lays out a CUDA worker's buffers, or says why the kernels cannot run the program.
func PlaceCUDABuffers(program *op.Program, p *Plan) (*CUDABuffers, error) {
	limits := p.Limits
	b := &CUDABuffers{
		TableLen:    choose.CeilDiv(limits.MaxModelLen, step.PageSize),
		RoPE:        map[*op.RoPE]struct{ InvFreq, Angles int64 }{},
		CacheScales: map[op.Value]int64{},
		Places:      map[*op.Matrix][]int64{},
		RowScales:   map[*op.Matrix]int64{},
		Starts:      map[op.Value]int64{},
		Heads:       make([]choose.Heads, len(program.Groups)),
	}
	b.Values = PlaceValues(program, func(v op.Value) int64 { return cudaValueBytes(program, limits, v) })
	b.Bytes = b.Values.Bytes
	take := func(bytes int64) int64 {
		b.Bytes += aligned(bytes)
		return b.Bytes - aligned(bytes)
	}

	for _, o := range program.Ops {
		if err := cudaCanRun(o); err != nil {
			return nil, err
		}
		if l, ok := o.(op.Linear); ok {
			for _, part := range l.Weight.Parts {
				b.Places[l.Weight] = append(b.Places[l.Weight], take(int64(pack.PlacesBytes(len(quant.Order(part))))))
			}
			if l.Weight.Parts[0].Layout().Inputs.Round != "" {
				b.RowScales[l.Weight] = take(4 * int64(l.Weight.Rows))
			}
		}
		if gather, ok := o.(op.AllGather); ok {
			b.Starts[gather.Out] = take(4 * int64(len(gather.Widths)+1))
		}
		if a, ok := o.(op.Attend); ok {
			b.Heads[a.Group] = choose.Heads{Query: a.Heads, KV: a.KVHeads, Dim: a.HeadDim, Window: a.Window}
			if a.KeyScales != nil {
				b.CacheScales[a.Out] = take(8 * int64(a.KVHeads))
			}
			if _, placed := b.RoPE[a.RoPE]; !placed {
				b.RoPE[a.RoPE] = struct{ InvFreq, Angles int64 }{
					take(int64(a.HeadDim) * 2), take(int64(limits.MaxStepTokens) * int64(a.HeadDim) * 4),
				}
			}
		}
	}

	slots := int64(limits.MaxSeqs)
	b.State = b.Bytes
	b.InputBytes = CUDAPatches*8 + limits.MaxStepTokens*rowBytes + limits.MaxQueries*queryBytes + alignment
	for range p.Tables {
		b.Tables = append(b.Tables, take(slots*int64(b.TableLen)*4))
	}
	var shares, arrivals int64
	for _, h := range b.Heads {
		if h.KV == 0 {
			continue
		}
		b.InputBytes += workBytes * (h.MaxPrefillWork(limits.MaxStepTokens, limits.MaxSeqs) + limits.MaxSeqs + choose.MaxCuts)
		shares, arrivals = choose.PrefillShareBytes, max(arrivals, h.ArrivalBytes())
	}
	b.LastTokens = take(slots * 4)
	b.Biases = take(slots * step.MaxBiases * 8)
	b.Counts = take(slots * int64(CUDAStride(program.Logits())) * 2)
	if b.Bytes-b.State > 4<<32 {
		return nil, fmt.Errorf("the page tables and counts of %d sequences pass 16 GiB; lower --max-num-seqs", slots)
	}
	scratch, pieces := cudaDeltaBytes(program.Recurrent, limits)
	b.Delta, b.InputBytes = take(scratch), b.InputBytes+pieces
	b.Shares, b.Arrivals = take(shares), take(arrivals)
	b.ResultBytes = CUDATimesBytes + limits.MaxQueries*resultBytes
	b.Input, b.Results = take(int64(b.InputBytes)), take(int64(b.ResultBytes))
	b.SteerBytes = limits.MaxSeqs * (steerBytes + 4*step.MaskWords(program.Logits().Width) + 8*step.MaxBiases)
	b.Steers = take(int64(b.SteerBytes))
	b.Surveys = take(int64(limits.MaxQueries * choose.SurveyBytes(program.Logits().Width)))
	b.Workspace, b.SplitArrivals = take(CUDAWorkspaceBytes), take(4*choose.MaxSplitBlocks)
	prepared, wide := cudaScratchBytes(program, limits)
	b.Prepared, b.InputScales = take(prepared), take(4*int64(limits.MaxStepTokens))
	experts, gathered := placeCUDAExperts(program, limits, take)
	b.Experts, b.Wide, b.WideBytes = experts, take(max(wide, gathered)), max(wide, gathered)
	b.Staging = take(cudaStagingBytes(program, limits))
	return b, nil
}

// cudaScratchBytes sizes the room for inputs that are reordered, rotated or rounded, and
// for one widened matrix or 8-bit product. The head has few rows, and is never widened.
func cudaScratchBytes(program *op.Program, limits Limits) (prepared, wide int64) {
	for _, o := range program.Ops {
		l, ok := o.(op.Linear)
		if !ok {
			continue
		}
		rows, n, k := int64(limits.Rows(l.In)), int64(l.Weight.Rows), int64(l.Weight.Cols)
		for _, part := range l.Weight.Parts {
			layout := part.Layout()
			if layout.Inputs != (quant.Inputs{}) || quant.Order(part) != nil {
				prepared = max(prepared, 2*rows*k)
			}
			if !layout.Code.Dense() && !l.Out.Sampled || l.Weight.Exact != nil {
				wide = max(wide, 2*n*k)
			}
			if layout.Inputs.Round != "" && !l.Out.Sampled {
				wide = max(wide, 4*rows*n)
			}
		}
	}
	return prepared, wide
}

func cudaStagingBytes(program *op.Program, limits Limits) (bytes int64) {
	for _, o := range program.Ops {
		switch o := o.(type) {
		case op.AllReduce:
			bytes = max(bytes, CUDAProbeBytes, 4*int64(limits.Rows(o.In))*int64(o.In.Width))
		case op.AllGather:
			bytes = max(bytes, CUDAProbeBytes, int64(len(o.Widths))*cudaValueBytes(program, limits, o.In))
		case op.Send, op.Receive:
			bytes = max(bytes, CUDAProbeBytes)
		}
	}
	return bytes
}

// CUDAIsFloat reports whether a value has a buffer of its own in fp32: the residual stream,
// the logits, products that are gathered into either, and all that a norm reads. The rest is 16 bits.
func CUDAIsFloat(program *op.Program, v op.Value) bool {
	switch program.Ops[v.ID].(type) {
	case op.Embed, op.Receive, op.AddNormed:
		return true
	case op.Linear:
		if _, gathered := gatherOf(program, v); gathered {
			return true
		}
	}
	switch reader := program.Reader(v).(type) {
	case op.AddNormed, op.Scale, op.RMSNorm:
		return true
	case op.AllReduce:
		return CUDAIsFloat(program, reader.Out)
	}
	return v == program.Logits()
}

// gatherOf returns the op that gathers v, if one does.
func gatherOf(program *op.Program, v op.Value) (op.AllGather, bool) {
	gather, ok := program.Ops[min(v.ID+1, len(program.Ops)-1)].(op.AllGather)
	return gather, ok && gather.In == v
}

func cudaValueBytes(program *op.Program, limits Limits, v op.Value) int64 {
	stride := CUDAStride(v)
	if gather, ok := gatherOf(program, v); ok {
		stride = CUDAStride(op.Value{Width: slices.Max(gather.Widths)}) // NCCL takes as much from each rank
	}
	values := int64(limits.Rows(v)) * int64(stride)
	if CUDAIsFloat(program, v) {
		return 4 * values
	}
	return 2 * values
}

func cudaCanRun(o op.Op) error {
	switch o := o.(type) {
	case op.Linear:
		if o.Weight.Cols%8 != 0 {
			return fmt.Errorf("%s has %d inputs, and the CUDA kernels need a multiple of 8; use --device cpu", o.Weight.Name, o.Weight.Cols)
		}
	case op.Experts:
		return cudaCanRunExperts(o)
	case op.SwiGLU:
		if o.Out.Width%8 != 0 {
			return fmt.Errorf("the MLP has %d inner columns, and the CUDA kernels need a multiple of 8; use --device cpu", o.Out.Width)
		}
	case op.AddNormed:
		if width := o.Norm.Scale.Len; width%8 != 0 || width > choose.MaxNormedWidth {
			return fmt.Errorf("%s has %d values, and the CUDA kernels need a multiple of 8 up to %d; use --device cpu", o.Norm.Scale.Name, width, choose.MaxNormedWidth)
		}
	case op.DeltaRule:
		return cudaCanRunDelta(o)
	case op.Attend:
		if o.HeadDim%16 != 0 || o.HeadDim > choose.MaxHeadDim {
			return fmt.Errorf("the head size is %d, and the CUDA kernels need a multiple of 16 up to %d; use --device cpu", o.HeadDim, choose.MaxHeadDim)
		}
	}
	return nil
}

func cudaNeeds(program *op.Program, p *Plan) (buffers, reserve int64, err error) {
	b, err := PlaceCUDABuffers(program, p)
	if err != nil {
		return 0, 0, err
	}
	team := int64(ncclReserve)
	if p.Device.Fabric != 0 {
		team = ncclFabricReserve
	}
	teams := min(p.Split.Width()-1, 1) + min(p.Split.Stages()-1, 1)
	return b.Bytes, cudaReserve + int64(teams)*team, nil
}

// CUDAPacking packs for kernels that compute in DType, which sizes do not depend on.
type CUDAPacking struct{ DType quant.DType }

func cudaPacking() Packing { return CUDAPacking{quant.BF16} }

// TileRows implements [Packing].
func (CUDAPacking) TileRows() int { return pack.TileRows }

// Bytes implements [Packing].
func (p CUDAPacking) Bytes(l quant.Layout, rows, cols int) int64 {
	format := pack.FormatOf(l, p.DType)
	return format.Bytes(rows, cols)
}

// Pack implements [Packing].
func (p CUDAPacking) Pack(dst, src []byte, l quant.Layout, rows, cols int) {
	format := pack.FormatOf(l, p.DType)
	format.Pack(dst, src, rows, cols)
}
