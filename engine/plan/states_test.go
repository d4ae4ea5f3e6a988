package plan

import (
	"strings"
	"testing"

	"github.com/llmd/llmd/engine/op"
)

// nineB has Qwen3.5-9B's shape: 32 KiB of pages a token, and states of 50 MiB.
const nineB = `"model_type":"qwen3_5_text","max_position_embeddings":262144`

func TestRecurrentStatesGrowWithTheCacheAndSayWhenTheyLimitTheBatch(t *testing.T) {
	for _, c := range []struct {
		card    int64
		options Options
		states  int
		limits  bool
	}{
		{80, Options{}, 64, true},
		{80, Options{MaxSeqs: 200}, 250, false},
		{80, Options{MaxSeqs: 4, NoPrefixCaching: true}, 4, false},
		{80, Options{MaxModelLen: 8192, KVCacheBytes: 40 * gib}, 501, false},
		{24, Options{}, leastStates, true},
	} {
		p, err := New(shaped(t, nineB), idle(CUDA, c.card*gib), c.options)
		if err != nil {
			t.Fatal(err)
		}
		if limits := strings.Contains(strings.Join(p.Notes, " "), "recurrent states"); p.States != c.states || limits != c.limits {
			t.Errorf("%d GiB, %+v: %d states, and the notes %q", c.card, c.options, p.States, p.Notes)
		}
	}
}

func TestAShorterContextIsAdvisedWhereItGivesMoreStates(t *testing.T) {
	for card, helps := range map[int64]bool{24: true, 80: false} {
		long, err := New(shaped(t, nineB), idle(CUDA, card*gib), Options{})
		short, other := New(shaped(t, nineB), idle(CUDA, card*gib), Options{MaxModelLen: 8192})
		if err != nil || other != nil {
			t.Fatal(err, other)
		}
		if advised := strings.Contains(strings.Join(long.Notes, " "), "A shorter --max-model-len"); advised != helps || short.States > long.States != helps {
			t.Errorf("%d GiB: %d states, or %d in a short context, and the notes %q", card, long.States, short.States, long.Notes)
		}
	}
}

func TestQuantisingAtLoadLeavesTheDeltaRulesGatesAlone(t *testing.T) {
	ops := quantised(shaped(t, nineB).Program(16), "int4").Ops
	for i, part := range ops[2].(op.Linear).Weight.Parts {
		if rows, _ := part.Shape(); part.Layout().Code.Dense() != (rows == 32) {
			t.Errorf("part %d, of %d rows, is %s", i, rows, part.Layout().Code)
		}
	}
}

func TestTheGPURefusesDeltaHeadsThatItHasNoKernelFor(t *testing.T) {
	m := shaped(t, nineB+`,"linear_key_head_dim":200`)
	_, onCard := New(m, idle(CUDA, 80*gib), Options{})
	if _, onCPU := New(m, idle(CPU, 256*gib), Options{}); onCPU != nil || onCard == nil || !strings.Contains(onCard.Error(), "heads of 200 keys") {
		t.Errorf("got %v on a card, and %v on the CPU", onCard, onCPU)
	}
}
