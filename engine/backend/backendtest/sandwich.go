package backendtest

import (
	"testing"

	"github.com/llmd/llmd/quant"
)

// sandwichesCombine takes the models that normalise what they add to the residual stream through
// the cells of [Config.everythingCombines], and through the losses that a load may add.
func (c Config) sandwichesCombine(t *testing.T) {
	names := []string{"gemma4-shared-caches", "gemma3-multimodal-linear", "gemma4-experts"}
	for i, name := range thinned(c, names, 0) {
		a := arithmetic{[]quant.DType{quant.BF16, quant.F16}[i%2], c.Options.Eager || i == 1}
		t.Run(name+"/"+a.name(), func(t *testing.T) { c.familyCombines(t, name, a, 1) })
	}
	if !c.SkipLong {
		c.eachLoss(t, len(losses), func(t *testing.T, turn int) *fixture { return builtIn(t, names[turn%2]) })
	}
}
