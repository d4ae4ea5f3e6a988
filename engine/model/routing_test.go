package model_test

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/llmd/llmd/engine/backend/ref"
	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
)

func TestRandomWeightsSpreadTheRouting(t *testing.T) {
	const tokens, hidden, experts = 64, 1024, 8
	text := make([]int32, tokens)
	for i := range text {
		text[i] = int32(i)
	}
	path := filepath.Join(t.TempDir(), "config.json")
	must(0, os.WriteFile(path, fmt.Appendf(nil, `{"model_type":"qwen3_moe","vocab_size":%d,"hidden_size":%d,"num_experts":%d,"num_experts_per_tok":1,
		"num_hidden_layers":4,"num_attention_heads":2,"num_key_value_heads":1,"head_dim":128,"moe_intermediate_size":16}`, tokens, hidden, experts), 0o600))
	program, chosen := must(model.Open(path, model.Options{RandomWeights: true})).Program(tokens), map[int]int{}
	last := program.Ops[len(program.Ops)-5].(op.Experts)
	router := must(ref.ReadParts(last.Router.Parts, "float32"))[0].Values
	must(ref.Trace(program, text, nil, func(o op.Op, x []float32) {
		for i := 0; o.Writes() == last.RouterIn && i < tokens; i++ {
			chosen[ref.Route(ref.Linear(x[i*hidden:][:hidden], router, nil, hidden), nil, last.Mixture)[0].Expert]++
		}
	}))
	if len(chosen) < experts || slices.Max(slices.Collect(maps.Values(chosen))) > 2*tokens/experts {
		t.Errorf("the last layer's experts have these counts of tokens: %v", chosen)
	}
}
