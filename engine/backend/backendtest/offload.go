package backendtest

import "testing"

// RunOffload checks a card's back end with the experts of one layer in RAM, and with those of all.
func RunOffload(t *testing.T, c Config) {
	c.SkipLong = c.SkipLong || c.Quick
	one, all := c, c
	one.Options.CPUMoE, all.Options.CPUMoE = 1, 99
	room := size{slots: 4, stepTokens: pick(c, 512, 64)}
	for _, name := range pick(c, []string{"gpt-oss", "mixtral", "qwen3-moe-stacked-partly-dense", "qwen3.5-moe", "gemma4-experts"}, []string{"gpt-oss"}) {
		t.Run(name+"/one", func(t *testing.T) { one.match(t, builtIn(t, name), room, []schedule{chunked}) })
		t.Run(name+"/all", func(t *testing.T) { all.match(t, builtIn(t, name), room, []schedule{batched}) })
	}
	t.Run("OpensOnAnImage", func(t *testing.T) { all.openOnImage(t, all.expertsForImage(t)) })
	t.Run("Split", func(t *testing.T) {
		all.splitBy(split{2, 2}).match(t, builtIn(t, "qwen3-moe"), room, []schedule{chunked})
	})
	if c.Quick {
		t.Run("AtLoad", func(t *testing.T) { all.withLoss(t, builtIn(t, "gpt-oss"), "int8", "") })
	} else {
		t.Run("ExpertsCombine", all.expertsCombine)
	}
}
