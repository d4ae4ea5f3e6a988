package cuda

import "github.com/llmd/llmd/kernels/choose"

// divisionArgs is the kernels' Division.
type divisionArgs struct {
	shares, listed Ptr
	expertBytes    int64
	choose.Division
	arranges int32
}

// routing is what a product knows of the rows of its experts; see [Grouped].
type routing struct{ offsets, sources Ptr }

// divide launches what a product's units need first. Blocks of an expert's rows count from a multiple of alignment.
func (q *Queue) divide(p product, r routing, d choose.Division, alignment int32) divisionArgs {
	if p.Experts == 0 {
		return divisionArgs{shares: q.scratch.Workspace.At, Division: d}
	}
	type args struct {
		listed, offsets               Ptr
		experts, blockRows, alignment int32
	}
	listed := q.scratch.Workspace.At
	launch(q, kernelName{module: "units", name: "list_rows"}, 1, 1, args{listed, r.offsets, int32(p.Experts), d.BlockRows, alignment})
	return divisionArgs{listed: listed, expertBytes: p.Format.Bytes(p.N, p.K), Division: d}
}

func (q *Queue) gemm(p product, r routing) {
	type args struct {
		w         weightArgs
		x, gather Ptr
		out       outputArgs
		division  divisionArgs
		arrivals  Ptr
		stages    int32
	}
	plan := choose.GemmFor(q.card, p.Shape)
	x, d := q.plainInputs(p), q.divide(p, r, plan.Division, 1)
	height := 64
	if plan.BlockRows == 16 {
		height = 16
	}
	launch(q, q.productKernel("gemm", p.Format, height), plan.Units(), 1, args{p.w, x, r.sources, p.out, d, q.scratch.Arrivals, plan.Stages})
}
