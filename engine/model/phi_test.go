package model

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/llmd/llmd/quant"
)

const (
	phi      = `"model_type":"phi3","head_dim":8,"max_position_embeddings":131072,`
	longRoPE = `"rope_scaling":{"type":"longrope","short_factor":[2,2,2,2],"long_factor":[8,8,8,8]`
)

func TestLongRoPEIsFixedFromTheContextAndSaysSo(t *testing.T) {
	for _, kind := range []string{"longrope", "su", "yarn"} {
		m := mustOpen(t, files{"config.json": tiny(phi + strings.Replace(longRoPE, "longrope", kind, 1) + "}")})
		for length, first := range map[int]float32{4096: 1.0 / 2, 4097: 1.0 / 8} {
			const amplitude = 1.1902381 // transformers', for 32 times 4,096 positions
			rope, notes := attentions(m.Program(length))[0].RoPE, fmt.Sprint(m.Notes(length))
			if rope.InvFreq[0] != first || rope.Scale != amplitude || strings.Contains(notes, "--max-model-len 4096") != (length > 4096) {
				t.Errorf("%s at %d tokens: got %v, with the notes %s", kind, length, rope, notes)
			}
		}
	}
}

func TestBadPhiConfigsAreExplained(t *testing.T) {
	for keys, says := range map[string]string{
		`"rope_scaling":{"type":"longrope"}`:                "4 positive numbers",
		longRoPE + `,"long_factor":[8,8,0,8]}`:              "4 positive numbers",
		longRoPE + `},"partial_rotary_factor":0.5`:          "2 positive numbers",
		longRoPE + `},"original_max_position_embeddings":1`: "at least 2",
		`"partial_rotary_factor":0.7`:                       "partial_rotary_factor is 0.7",
		`"rope_parameters":{"partial_rotary_factor":2}`:     "partial_rotary_factor is 2",
	} {
		_, err := open(t, files{"config.json": tiny(phi + keys)})
		wantRefusal(t, err, quant.ErrDamaged, says)
	}
	_, err := open(t, files{"config.json": tiny(phi + longRoPE + `,"long_mscale":1.2}`)})
	wantRefusal(t, err, quant.ErrUnsupported, "long_mscale")
	_, err = open(t, files{"config.json": tiny(`"model_type":"phi3"`), "model.safetensors": weights(nil)})
	wantRefusal(t, err, quant.ErrDamaged, `lacks tensor "model.layers.0.self_attn.qkv_proj.weight"`)
}

func TestEveryFamilyHeedsOrRefusesKeysThatChangeTheArithmetic(t *testing.T) {
	changes := map[string]any{"hidden_act": "gelu", partialKey: 0.5, "per_layer_config": map[string]any{"0": map[string]int{"head_dim": 32}}}
	for key, values := range neutral {
		if changes[key] == nil && len(values) > 0 && (values[0] == true || values[0] == false) {
			changes[key] = values[0] == false
		} else if changes[key] == nil {
			changes[key] = 30
		}
	}
	for _, f := range families {
		plain := fmt.Sprintf(`"model_type":%q,"head_dim":16,"full_attention_interval":1`, f.name)
		if f.name == gemma4Family.name {
			plain += `,"enable_moe_block":true,"num_experts":2,"top_k_experts":1,"moe_intermediate_size":8`
		}
		for key, value := range changes {
			text, _ := json.Marshal(value)
			m, err := open(t, files{"config.json": tiny(fmt.Sprintf("%s,%q:%s", plain, key, text))})
			if slices.Contains(f.neutral[key], value) {
				if err != nil {
					t.Errorf("%s takes %s as harmless, but got %v", f.name, key, err)
				}
			} else if !slices.Contains(f.implements, key) {
				wantRefusal(t, err, quant.ErrUnsupported, fmt.Sprintf("sets %s to %s", key, text))
			} else if err != nil || outline(m) == outline(mustOpen(t, files{"config.json": tiny(plain)})) {
				t.Errorf("%s claims %s, but %s changes nothing (%v)", f.name, key, text, err)
			}
		}
	}
}

func outline(m *Model) string {
	text, _ := json.Marshal(m.Program(16))
	return string(text)
}

// numbered is a column of its own rows' numbers.
type numbered struct{ quant.Matrix }

func (numbered) Layout() quant.Layout    { return quant.Layout{Code: quant.F32} }
func (numbered) Shape() (rows, cols int) { return 0, 1 }

func (numbered) Read(dst []byte, s quant.Slice) error {
	for i := range s.Rows {
		quant.F32.Encode(dst[4*i:], []float32{float32(s.Row + i)})
	}
	return nil
}

func TestAnySliceOfPairedRowsIsInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		half := rapid.IntRange(2, 9).Draw(t, "half")
		moving := rapid.IntRange(1, half).Draw(t, "moving")
		var want []float32
		for head := 0; head < 6*half; head += 2 * half {
			for _, run := range [][2]int{{0, moving}, {2 * moving, half + moving}, {moving, 2 * moving}, {half + moving, 2 * half}} {
				for row := run[0]; row < run[1]; row++ {
					want = append(want, float32(head+row))
				}
			}
		}
		first := rapid.IntRange(0, len(want)).Draw(t, "first")
		got := make([]float32, rapid.IntRange(0, len(want)-first).Draw(t, "rows"))
		data := make([]byte, 4*len(got))
		err := quant.Pick(numbered{}, len(want), paired(2*half, moving)).Read(data, quant.Slice{Row: first, Rows: len(got), Cols: 1})
		if quant.F32.Decode(got, data); err != nil || !slices.Equal(got, want[first:][:len(got)]) {
			t.Fatalf("got rows %v (%v) of %v", got, err, want)
		}
	})
}
