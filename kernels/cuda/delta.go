package cuda

import "github.com/llmd/llmd/kernels/choose"

// DeltaRule is one layer of the gated delta rule. Its vectors are fp32.
type DeltaRule struct {
	Out, In Ptr
	// States is this layer's part of state 0, and the next state is StateBytes further.
	States Ptr
	// Scratch has choose.DeltaTokenBytes for each of Rows and each value head.
	Scratch                     Ptr
	pieces, starts              Ptr
	Conv, Decay, StepBias, Norm Ptr
	StateBytes                  int64
	Rows, InStride              int32
	// Value head h reads key head (h + Skew) / Share % KeyHeads.
	KeyHeads, ValueHeads, KeyDim, ValueDim, Share, Skew int32
	Eps                                                 float32
}

// DeltaWork lists a step's spans on the device.
type DeltaWork struct {
	// Lone has a choose.Piece for each span of one token, which zeros may pad.
	Lone WorkList
	// Pieces has those of the other spans, and Starts the index of each one's first, as an int32.
	Pieces, Starts WorkList
}

// DeltaRule launches d.
func (q *Queue) DeltaRule(d DeltaRule, work DeltaWork) {
	run := func(name string, pieces Ptr, blocks int) {
		if d.pieces, d.starts = pieces, work.Starts.At; blocks > 0 {
			launch(q, kernelName{module: "delta", name: name, dtype: q.dtype}, int(d.ValueHeads), blocks, d)
		}
	}
	run("delta_prepare", work.Pieces.At, work.Pieces.Len)
	run("delta_scan", work.Pieces.At, work.Starts.Len)
	run("delta_step", work.Lone.At, work.Lone.Len)
}

// SigmoidGate writes in times the sigmoid of by. Each has that many 16-bit values, a multiple of 8.
func (q *Queue) SigmoidGate(out, in, by Ptr, values int) {
	type args struct {
		out, in, by Ptr
		count       int32
	}
	launch(q, kernelName{module: "delta", name: "sigmoid_gate", dtype: q.dtype}, choose.CeilDiv(values/8, 256), 1, args{out, in, by, int32(values / 8)})
}
