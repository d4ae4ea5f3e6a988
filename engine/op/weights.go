package op

import "github.com/llmd/llmd/quant"

// Cut says how a weight may be shared out between ranks.
type Cut uint8

// The ways to cut a weight.
const (
	CutNever   Cut = iota // every rank holds all of it
	CutRows               // by outputs, each part on its own
	CutHeads              // by outputs, at head boundaries
	CutColumns            // by inputs; the ranks' results are summed
)

// Matrix is one or more checkpoint matrices, stacked by rows. Tied weights are
// one Matrix that two ops point to.
type Matrix struct {
	Name       string
	Rows, Cols int
	Parts      []quant.Matrix
	// Exact holds the parts as the checkpoint has them, where Parts are quantised at load.
	Exact []quant.Matrix
	// Delicate counts the last parts that are never quantised at load.
	Delicate int
	Cut      Cut
	// Bias is nil where the layer has none.
	Bias *Vector
}

// Vector is one or more checkpoint vectors, end to end. Back ends hold it in float32.
type Vector struct {
	Name  string
	Len   int
	Parts []quant.Matrix
}

// Norm holds the parameters of an RMS norm.
type Norm struct {
	Scale *Vector
	Eps   float32
}
