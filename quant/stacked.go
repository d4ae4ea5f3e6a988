package quant

import (
	"fmt"
	"strings"
)

// stackedSuffixes pairs what follows the name of a stack of matrices with what follows that of one.
var stackedSuffixes = [][2]string{
	{"", ".weight"}, {"_bias", ".bias"}, {"_blocks", ".weight_blocks"}, {"_scales", ".weight_scales"},
	{"_scale_inv", ".weight_scale_inv"}, {".weight", ".weight"}, {".bias", ".bias"},
}

func (c *checkpoint) Unstack(name string, count int) (found bool, err error) {
	for _, suffix := range stackedSuffixes {
		t := c.tensors[name+suffix[0]]
		if t == nil {
			continue
		}
		if len(t.shape) < 2 || t.shape[0] != count {
			return false, Errorf(ErrDamaged, "tensor %q in %s has shape %v, but %s calls for %d experts; %s", t.name, t.path, t.shape, c.configName, count, SameModel)
		}
		found, c.used[t.name] = true, true
		for i := range int64(count) {
			one, size := *t, (t.end-t.start)/int64(count)
			one.name, one.shape, one.start, one.end = fmt.Sprint(name, ".", i, suffix[1]), t.shape[1:], t.start+i*size, t.start+(i+1)*size
			c.tensors[one.name] = &one
		}
	}
	return found, nil
}

func (g *GGUF) Unstack(name string, count int) (bool, error) {
	found, err := g.checkpoint.Unstack(name, count)
	for i := 0; found && i < count; i++ {
		g.types[fmt.Sprint(name, ".", i, ".weight")] = g.types[name+".weight"]
	}
	return found, err
}

// mxfp4 is gpt-oss's format, in which only the experts are packed.
type mxfp4 struct{}

func parseMXFP4(settings) (method, error) { return mxfp4{}, nil }

func (mxfp4) quantises(module string) (bool, error) {
	return strings.Contains(module, ".experts."), nil
}

func (mxfp4) matrix(m *module) *packed {
	const group = 32
	m.divisible(m.cols, "inputs", group)
	p := &packed{layout: Layout{Code: E2M1}, name: "4-bit experts"}
	p.codes = rowCodes(m.tensor("weight_blocks", u8, []int{m.rows, m.cols / group, group / 2}), E2M1, m.cols/2)
	p.scaleBy(m.scaleGrid("weight_scales", e8m0, scaleShape{1, group}))
	return p
}
