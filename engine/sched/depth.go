package sched

import "github.com/llmd/llmd/engine/op"

// attentionRate is the share of the products' operations a second that attention reaches.
const attentionRate = 0.6

// DepthCost returns what each position before a token adds to its cost, where the first token costs 1.
// It is far higher in a mixture of experts than where most layers are windowed or recurrent.
func DepthCost(program *op.Program) float64 {
	var weights, perKey int
	for _, o := range program.Ops {
		switch o := o.(type) {
		case op.Linear:
			if !o.Out.Sampled {
				weights += o.Weight.Rows * o.Weight.Cols
			}
		case op.Experts:
			weights += 3 * o.Taken() * o.Inner() * o.Out.Width
		case op.Attend:
			if o.Window == 0 {
				perKey += 2 * o.Heads * o.HeadDim
			} else {
				weights += o.Window * o.Heads * o.HeadDim
			}
		}
	}
	return float64(perKey) / attentionRate / float64(weights)
}
