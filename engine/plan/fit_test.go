package plan

import (
	"bytes"
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/dustin/go-humanize"
	"pgregory.net/rapid"

	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

const (
	gib = 1 << 30
	// eightB has Llama-3.1-8B's shape: 15 GiB of weights, and 128 KiB of cache a token.
	eightB = `"model_type":"llama","vocab_size":128256,"intermediate_size":14336,"num_key_value_heads":8,"max_position_embeddings":131072`
	// mixed has a window in 28 of its 32 layers.
	mixed = `"model_type":"qwen2","num_key_value_heads":8,"max_position_embeddings":131072,"use_sliding_window":true,"sliding_window":1024,"max_window_layers":4`
)

func shaped(t *testing.T, keys string) *model.Model {
	path := filepath.Join(t.TempDir(), "config.json")
	if err := os.WriteFile(path, []byte("{"+keys+"}"), 0o600); err != nil {
		t.Fatal(err)
	}
	m, err := model.Open(path, model.Options{RandomWeights: true})
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func idle(kind Kind, bytes int64) Device {
	return Device{Kind: kind, TotalBytes: bytes, FreeBytes: bytes, Threads: 8}
}

func TestDefaultsAndTheirNotes(t *testing.T) {
	for _, c := range []struct {
		keys                  string
		device                Device
		options               Options
		context, cache, steps int
		dtype                 quant.DType
		note                  string
	}{
		{eightB, idle(CUDA, 80*gib), Options{}, 131072, 131072, 4096, quant.BF16, "131,072 tokens, the longest that the model allows"},
		{eightB, idle(CUDA, 32*gib), Options{MaxModelLen: 4096}, 4096, 65536, 2048, quant.BF16, "random"},
		{eightB, idle(CUDA, 80*gib), Options{KVCacheBytes: gib, DType: "Half"}, 8192, 8192, 4096, quant.F16, "converted to float16"},
		{eightB + `,"dtype":"float32"`, idle(CUDA, 80*gib), Options{MaxStepTokens: 32}, 131072, 131072, 32, quant.BF16, "At most 32 sequences"},
		{eightB, idle(CPU, 32*gib), Options{}, 65536, 65536, 512, quant.BF16, "65,536 tokens, the longest that fits"},
		{eightB, idle(CPU, 24*gib), Options{MaxModelLen: 100}, 100, 49152, 512, quant.BF16, "The cache holds 49,152 tokens"},
		{eightB + `,"dtype":"float32"`, idle(CPU, 256*gib), Options{MaxSeqs: 1000}, 131072, 131072, 1000, quant.F32, "random"},
	} {
		p, err := New(shaped(t, c.keys), c.device, c.options)
		if err != nil {
			t.Fatal(err)
		}
		if p.MaxModelLen != c.context || p.CacheTokens != c.cache || p.MaxStepTokens != c.steps || p.DType != c.dtype || !strings.Contains(strings.Join(p.Notes, " "), c.note) {
			t.Errorf("%+v: got %+v", c.options, p)
		}
	}
}

func TestBadOptionsAreRefusedByFlag(t *testing.T) {
	m, card := shaped(t, eightB), Device{Kind: CUDA, TotalBytes: 80 * gib, FreeBytes: 40 * gib}
	for says, o := range map[string]Options{
		"--max-model-len 131073 must be from 2 to 131072": {MaxModelLen: 131073},
		"--max-num-seqs -1":                           {MaxSeqs: -1},
		"--max-num-batched-tokens 4 leaves no token":  {MaxSeqs: 8, MaxStepTokens: 4},
		`--dtype "int8" is unknown`:                   {DType: "int8"},
		`--dtype "float32" is not supported on a GPU`: {DType: "float32"},
		`--kv-cache-dtype "fp4"`:                      {KVCacheDType: "fp4"},
		`--kv-cache-dtype "float16"`:                  {KVCacheDType: "float16"},
		"--tensor-parallel-size 2":                    {TensorParallel: 2},
		"--pipeline-parallel-size 2":                  {PipelineParallel: 2},
		"--gpu-memory-utilization NaN":                {GPUMemoryUtilization: math.NaN()},
		"use 0.50 or less":                            {GPUMemoryUtilization: 0.9},
	} {
		_, err := New(m, card, o)
		if _, ok := errors.AsType[*OptionError](err); !ok || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want %q", err, says)
		}
	}
}

func TestRefusalGivesFiguresAndFlags(t *testing.T) {
	for _, c := range []struct {
		keys    string
		device  Device
		options Options
		says    []string
	}{
		{eightB, idle(CUDA, 24*gib), Options{MaxModelLen: 131072}, []string{"weights 15.0 GiB", "cache 16.0 GiB", "is 21.6 GiB", "fits with --max-model-len"}},
		{eightB, idle(CUDA, 4*gib), Options{}, []string{"256 tokens", "--device cpu"}},
		{eightB, idle(CUDA, 16*gib), Options{}, []string{"fits with -q int8"}},
		{eightB, idle(CUDA, 9*gib), Options{Quantization: "fp8"}, []string{"-q int4"}},
		{eightB, idle(CUDA, 32*gib), Options{MaxModelLen: 131072}, []string{"or with --kv-cache-dtype fp8, or with -q int8"}},
		{eightB, idle(CUDA, 18*gib), Options{MaxModelLen: 131072}, []string{"-q int4 --kv-cache-dtype fp8"}},
		{eightB, idle(CUDA, 9*gib), Options{MaxModelLen: 131072}, []string{"fits with --max-model-len", "-q int4 --kv-cache-dtype fp8"}},
		{eightB, idle(CUDA, 17*gib), Options{}, []string{"--gpu-memory-utilization 1.00"}},
		{eightB, idle(CUDA, 49*gib/2), Options{KVCacheBytes: 20 * gib, MaxModelLen: 8192}, []string{"cache 20.0 GiB", "--kv-cache-memory 7"}},
		{eightB, idle(CPU, 48*gib), Options{MaxModelLen: 131072}, []string{"a quarter of the RAM is 12.0 GiB", "--kv-cache-memory 16384MiB", "--max-model-len 98304"}},
		{eightB + `,"dtype":"float32"`, idle(CPU, 24*gib), Options{}, []string{"--dtype bfloat16"}},
	} {
		_, err := New(shaped(t, c.keys), c.device, c.options)
		t.Log(err)
		for _, says := range c.says {
			if _, ok := errors.AsType[*DoesNotFitError](err); !ok || !strings.Contains(err.Error(), says) {
				t.Errorf("got %v, want %q", err, says)
			}
		}
	}
}

// withFlags applies a remedy as a user would.
func withFlags(o Options, flags string) Options {
	for pair := range slices.Chunk(strings.Fields(flags), 2) {
		n, _ := strconv.Atoi(pair[1])
		switch pair[0] {
		case "--max-model-len":
			o.MaxModelLen = n
		case "--max-num-seqs":
			o.MaxSeqs = n
		case "--max-num-batched-tokens":
			o.MaxStepTokens = n
		case "--tensor-parallel-size":
			o.TensorParallel = n
		case "--pipeline-parallel-size":
			o.PipelineParallel = n
		case "-q":
			o.Quantization = pair[1]
		case "--kv-cache-dtype":
			o.KVCacheDType = pair[1]
		case "--dtype":
			o.DType = pair[1]
		case "--gpu-memory-utilization":
			o.GPUMemoryUtilization, _ = strconv.ParseFloat(pair[1], 64)
		case "--kv-cache-memory":
			bytes, _ := humanize.ParseBytes(pair[1])
			o.KVCacheBytes = int64(bytes)
		}
	}
	return o
}

func TestEveryPlanFitsAndEveryRemedyWorks(t *testing.T) {
	models := []*model.Model{shaped(t, eightB), shaped(t, mixed), shaped(t, `"model_type":"mistral","dtype":"float32"`), shaped(t, nineB)}
	rapid.Check(t, func(t *rapid.T) {
		m := models[rapid.IntRange(0, len(models)-1).Draw(t, "model")]
		d := idle(rapid.SampledFrom([]Kind{CPU, CUDA}).Draw(t, "kind"), rapid.Int64Range(5<<10, 60<<10).Draw(t, "MiB")<<20)
		o := Options{
			MaxModelLen:  rapid.SampledFrom([]int{0, 1001, 131072}).Draw(t, "length"),
			MaxSeqs:      rapid.SampledFrom([]int{0, 1, 700}).Draw(t, "seqs"),
			KVCacheBytes: rapid.SampledFrom([]int64{0, 1e6, 3e9, 2e10}).Draw(t, "cache"),
			Quantization: rapid.SampledFrom([]string{"", "", "fp8", "int4"}).Draw(t, "scheme"),
			KVCacheDType: rapid.SampledFrom([]string{"", "", "int8"}).Draw(t, "cache type"),
		}
		if d.Kind == CUDA {
			o.GPUMemoryUtilization = rapid.SampledFrom([]float64{0, 0.6, 1}).Draw(t, "share")
		}
		p, err := New(m, d, o)
		if tooBig, ok := errors.AsType[*DoesNotFitError](err); ok {
			for _, flags := range tooBig.Remedies {
				if _, err := New(m, d, withFlags(o, flags)); err != nil {
					t.Fatalf("%s does not help: %v", flags, err)
				}
			}
			return
		} else if err != nil {
			t.Fatal(err)
		}

		state := StateBytes(m.Program(16).Recurrent, d.Kind)
		pool := p.PoolBytes(m.Program(p.MaxModelLen))
		cache, page := int64(p.States)*state+pool, state+pool/int64(p.Pages)
		if p.Pages < p.Tables.Held(p.MaxModelLen, p.MaxStepTokens) || p.CacheTokens < p.MaxModelLen {
			t.Fatalf("the pool cannot hold a sequence: %+v", p)
		}
		spare := d.FreeBytes - p.TotalBytes()
		switch {
		case o.KVCacheBytes > 0:
			spare = min(spare, o.KVCacheBytes-cache)
		case o.GPUMemoryUtilization > 0:
			spare = int64(o.GPUMemoryUtilization*float64(d.TotalBytes)) - p.TotalBytes()
		case d.Kind == CUDA:
			spare -= d.FreeBytes / 10
		}
		if cache != p.CacheBytes || spare < 0 || (o.KVCacheBytes > 0 || o.GPUMemoryUtilization > 0) && spare >= page || p.MaxSeqs > p.MaxQueries || p.MaxQueries > p.MaxStepTokens {
			t.Fatalf("%d bytes to spare in %+v", spare, p)
		}
		if o.MaxModelLen == 0 && p.MaxModelLen < m.MaxContext {
			o.MaxModelLen = p.MaxModelLen + 16
			if _, err := New(m, d, o); err == nil {
				t.Fatalf("a context longer than %d fits", p.MaxModelLen)
			}
		}
	})
}

func TestPiecesPutEveryWeightInItsPlace(t *testing.T) {
	program := shaped(t, `"model_type":"qwen3","vocab_size":13,"hidden_size":24,"intermediate_size":40,"num_hidden_layers":2,
		"num_attention_heads":2,"num_key_value_heads":1,"head_dim":8,"attention_bias":true,"tie_word_embeddings":true`).Program(16)
	image := PlaceWeights(program, quant.F16, RowPacking{})
	want, seen := make([]byte, image.Bytes), map[int64]bool{}
	put := func(offset int64, dtype quant.DType, parts []quant.Matrix) {
		values, err := quant.Floats(parts...)
		if err != nil || offset%256 != 0 {
			t.Fatal(offset, err)
		}
		dtype.Encode(want[offset:], values)
		seen[offset] = true
	}
	vector := func(v *op.Vector) { put(image.Vector(v), quant.F32, v.Parts) }
	for _, o := range program.Ops {
		switch o := o.(type) {
		case op.Linear:
			if put(image.Matrix(o.Weight), quant.F16, o.Weight.Parts); o.Weight.Bias != nil {
				vector(o.Weight.Bias)
			}
		case op.RMSNorm:
			vector(o.Norm.Scale)
		case op.Attend:
			vector(o.QNorm.Scale)
			vector(o.KNorm.Scale)
		}
	}
	if len(seen) != 2*10+2 {
		t.Errorf("%d distinct places", len(seen))
	}
	for _, maxBytes := range []int{20, 100, 1 << 20} {
		got, end := make([]byte, image.Bytes), int64(0)
		for _, piece := range image.Pieces(maxBytes) {
			if err := piece.Read(got[piece.Offset:][:piece.Bytes]); err != nil || piece.Bytes > maxBytes || piece.Offset < end {
				t.Fatal(piece.Offset, piece.Bytes, err)
			}
			end = piece.Offset + int64(piece.Bytes)
		}
		if !bytes.Equal(got, want) {
			t.Errorf("pieces of %d bytes give another image", maxBytes)
		}
	}
}

func TestATokenReadsTheEmbeddingsOnlyIfTheyAreTied(t *testing.T) {
	for tied, unread := range map[string]int64{"true": 0, "false": 128256 * 4096 * 2} {
		p, err := New(shaped(t, eightB+`,"tie_word_embeddings":`+tied), idle(CUDA, 80*gib), Options{})
		if err != nil || p.WeightBytes-p.WeightBytesPerToken != unread {
			t.Errorf("tied %s: got %+v, %v", tied, p, err)
		}
	}
}

func TestATokenDoesNotReadThePaddingOfEightBitRows(t *testing.T) {
	p, err := New(shaped(t, eightB+`,"quantization_config":{"quant_method":"fp8","activation_scheme":"dynamic"}`), idle(CUDA, 80*gib), Options{})
	if err != nil {
		t.Fatal(err)
	}
	const codes, head = 32 * 4096 * (6144 + 4096 + 3*14336), 128256 * 4096 * 2
	if scales := p.WeightBytesPerToken - codes - head; scales < 0 || scales > 8<<20 {
		t.Errorf("a token reads %d bytes besides the codes and the head", scales)
	}
}

func TestVLLMsLargestSharesWorkOnAnIdleCardAndOnTheCPU(t *testing.T) {
	m, card := shaped(t, eightB), Device{Kind: CUDA, TotalBytes: 81920 << 20, FreeBytes: 81050 << 20}
	for says, d := range map[string]Device{"a little more than is free": card, "does not apply": idle(CPU, 512*gib)} {
		p, err := New(m, d, Options{GPUMemoryUtilization: 0.995, MaxModelLen: 4096})
		if err != nil || !strings.Contains(strings.Join(p.Notes, " "), says) {
			t.Fatalf("got %+v and %v, want the note %q", p, err, says)
		}
		if spare := d.FreeBytes - p.TotalBytes(); spare < 0 || d.Kind == CUDA && spare > gib || d.Kind == CPU && p.CacheTokens != defaultCacheTokens {
			t.Errorf("on the %s it leaves %d bytes, with a cache of %d tokens", d.Kind, spare, p.CacheTokens)
		}
	}
}
