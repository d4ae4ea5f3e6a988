package e2e

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
)

// smallShape is quick on a busy CPU, and has a context that no test reaches the end of.
const smallShape = `{"model_type": "qwen2", "vocab_size": 1003, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
	"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8192, "torch_dtype": "bfloat16"}`

type tensor struct {
	name  string
	shape []int
}

// tensorsOf lists the weights of a Llama, Qwen2 or Mixtral config.
func (h *home) tensorsOf(config string) []tensor {
	var c struct {
		Type    string `json:"model_type"`
		Vocab   int    `json:"vocab_size"`
		Hidden  int    `json:"hidden_size"`
		Inner   int    `json:"intermediate_size"`
		Layers  int    `json:"num_hidden_layers"`
		Heads   int    `json:"num_attention_heads"`
		KVHeads int    `json:"num_key_value_heads"`
		Experts int    `json:"num_local_experts"`
	}
	h.ok(json.Unmarshal([]byte(config), &c))
	all := []tensor{{"model.embed_tokens.weight", []int{c.Vocab, c.Hidden}}, {"lm_head.weight", []int{c.Vocab, c.Hidden}}, {"model.norm.weight", []int{c.Hidden}}}
	kv := c.Hidden / c.Heads * cmp.Or(c.KVHeads, c.Heads)
	for layer := range c.Layers {
		add := func(name string, shape ...int) {
			all = append(all, tensor{fmt.Sprintf("model.layers.%d.%s", layer, name), shape})
		}
		add("input_layernorm.weight", c.Hidden)
		add("post_attention_layernorm.weight", c.Hidden)
		for i, rows := range []int{c.Hidden, kv, kv} {
			name := fmt.Sprintf("self_attn.%c_proj", "qkv"[i])
			if add(name+".weight", rows, c.Hidden); c.Type == "qwen2" {
				add(name+".bias", rows)
			}
		}
		add("self_attn.o_proj.weight", c.Hidden, c.Hidden)
		if c.Experts > 0 {
			add("mlp.gate.weight", c.Experts, c.Hidden)
			add("mlp.experts.gate_up_proj", c.Experts, 2*c.Inner, c.Hidden)
			add("mlp.experts.down_proj", c.Experts, c.Hidden, c.Inner)
			continue
		}
		add("mlp.gate_proj.weight", c.Inner, c.Hidden)
		add("mlp.up_proj.weight", c.Inner, c.Hidden)
		add("mlp.down_proj.weight", c.Hidden, c.Inner)
	}
	return all
}

func (t tensor) bytes() int {
	size := 2
	for _, n := range t.shape {
		size *= n
	}
	return size
}

// writeModel makes a folder of seeded bfloat16 weights, with a tokenizer of bytes.
// edit, if set, may change the first values of a tensor.
func (h *home) writeModel(name, config string, seed uint64, edit func(tensor string, values []float32)) string {
	dir, tensors := filepath.Join(h.dir, name), h.tensorsOf(config)
	h.ok(os.MkdirAll(dir, 0o755))
	vocab, header, end := map[string]int{}, map[string]any{}, 0
	for b := range 256 {
		vocab[fmt.Sprintf("<0x%02X>", b)] = b
	}
	for _, t := range tensors {
		header[t.name] = map[string]any{"dtype": "BF16", "shape": t.shape, "data_offsets": []int{end, end + t.bytes()}}
		end += t.bytes()
	}
	tokenizer, _ := json.Marshal(map[string]any{
		"model":   map[string]any{"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": []string{}},
		"decoder": map[string]any{"type": "Sequence", "decoders": []map[string]string{{"type": "ByteFallback"}, {"type": "Fuse"}}},
	})
	h.ok(os.WriteFile(filepath.Join(dir, "tokenizer.json"), tokenizer, 0o644))
	h.ok(os.WriteFile(filepath.Join(dir, "config.json"), []byte(config), 0o644))

	file, err := os.Create(filepath.Join(dir, "model.safetensors"))
	h.ok(err)
	out, random := bufio.NewWriterSize(file, 1<<20), rand.New(rand.NewPCG(seed, 0))
	text, _ := json.Marshal(header)
	_, _ = out.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...)) // Flush tells
	for _, t := range tensors {
		values := make([]float32, min(t.bytes()/2, 262147)) // a larger tensor repeats a prime number of them
		for i := range values {
			if values[i] = float32(2 * random.NormFloat64() / math.Sqrt(float64(t.shape[len(t.shape)-1]))); strings.Contains(t.name, "norm") {
				values[i] = 1
			}
		}
		if edit != nil {
			edit(t.name, values)
		}
		var block []byte
		for _, v := range values {
			block = binary.LittleEndian.AppendUint16(block, uint16(math.Float32bits(v)>>16))
		}
		for left := t.bytes(); left > 0; left -= len(block) {
			_, _ = out.Write(block[:min(left, len(block))])
		}
	}
	h.ok(cmp.Or(out.Flush(), file.Close()))
	return dir
}
