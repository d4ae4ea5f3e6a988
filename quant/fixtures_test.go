package quant

import (
	"cmp"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
)

// fixture is a checkpoint that a format's own library wrote.
type fixture struct {
	name, dir string
	format    Format
	file      []byte
	// products holds, for each packed module, the library's weights times a vector.
	products map[string][]float32
	cols     func(module string) int
	experts  int
}

func entriesOf(file []byte) entries {
	all := entries{}
	for _, t := range must(readHeader(strings.NewReader(string(file)), int64(len(file)), "")) {
		all[t.name] = entry{t.dtype, t.shape, file[t.start:t.end]}
	}
	return all
}

func readFixture(name string) fixture {
	f := fixture{name: name, dir: filepath.Join("fixtures/testdata/cases", name), products: map[string][]float32{}}
	var config struct {
		Declaration
		Hidden  int `json:"hidden_size"`
		Inner   int `json:"intermediate_size"`
		Heads   int `json:"num_attention_heads"`
		HeadDim int `json:"head_dim"`
		Experts int `json:"num_local_experts"`
	}
	path := filepath.Join(f.dir, "config.json")
	must(0, ReadJSON(path, &config))
	f.format, f.experts = must(config.Detect(path)), config.Experts
	f.file = must(os.ReadFile(must(filepath.Glob(f.dir + "/*model*.safetensors"))[0]))
	for module, e := range entriesOf(must(os.ReadFile(f.dir + "/products.safetensors"))) {
		f.products[module] = make([]float32, e.shape[0])
		F32.Decode(f.products[module], e.data)
	}
	f.cols = func(module string) int {
		switch filepath.Ext(cmp.Or(stackOf(module), module)) {
		case ".down_proj", ".w2":
			return config.Inner
		case ".o_proj", ".out_proj":
			return config.Heads * config.HeadDim
		}
		return config.Hidden
	}
	return f
}

func allFixtures() (all []fixture) {
	for _, folder := range must(fs.ReadDir(os.DirFS("fixtures"), "testdata/cases")) {
		all = append(all, readFixture(folder.Name()))
	}
	return all
}

func eachFixture(t *testing.T, test func(*testing.T, fixture)) {
	for _, f := range allFixtures() {
		t.Run(f.name, func(t *testing.T) { test(t, f) })
	}
}

func (f fixture) modules() []string { return slices.Sorted(maps.Keys(f.products)) }

// stackOf returns the stack that a module is one matrix of, or "".
func stackOf(module string) string {
	if stack, found := strings.CutSuffix(strings.TrimRight(module, "0123456789"), "."); found {
		return stack
	}
	return ""
}

func (f fixture) matrix(source Source, module string) (Matrix, error) {
	if _, err := source.Unstack(stackOf(module), f.experts); err != nil {
		return nil, err
	}
	return source.Matrix(module, len(f.products[module]), f.cols(module))
}

func TestEveryMethodHasAFixture(t *testing.T) {
	seen := map[string]bool{}
	for _, f := range allFixtures() {
		seen[f.format.Method] = true
	}
	if got := slices.Sorted(maps.Keys(seen)); !slices.Equal(got, Methods()) {
		t.Errorf("got %v, want %v", got, Methods())
	}
}

// A second rounding, even to bfloat16, would be a hundred times past this bound.
const float32Slack = 1e-5

func TestWeightsAreThoseOfTheFormatsOwnLibrary(t *testing.T) {
	eachFixture(t, func(t *testing.T, f fixture) {
		source := must(f.format.Open(f.dir, false))
		defer source.Close()
		for module, want := range f.products {
			m, cols := must(f.matrix(source, module)), f.cols(module)
			weights := weightsOf(m)
			for row := range want {
				got := 0.0
				for col, w := range weights[row*cols:][:cols] {
					got += float64(w) * math.Cos(float64(col))
				}
				if !(math.Abs(got-float64(want[row])) < float32Slack) || m.Layout().Code.Dense() {
					t.Fatalf("%s, row %d: got %g, want %g, in %+v", module, row, got, want[row], m.Layout())
				}
			}
			checkSlices(t, m, 2)
		}
	})
}

func TestHeadersAloneAndRandomWeightsGiveTheSameLayouts(t *testing.T) {
	eachFixture(t, func(t *testing.T, f fixture) {
		hollow := entriesOf(f.file)
		for name, e := range hollow {
			hollow[name] = entry{e.dtype, e.shape, make([]byte, len(e.data))}
		}
		whole := must(openFileOf(t, f.format, f.file, false))
		headers := must(openFileOf(t, f.format, hollow.encode(), true))
		random := f.format.Random(floatTypes[hollow["model.norm.weight"].dtype])
		outline := func(source Source, module string) []any {
			m := must(f.matrix(source, module))
			l := m.Layout()
			return []any{l.Code, l.Group, l.Scale.Size(), l.Zero, l.Inputs.Round, l.Inputs.Scale != 0, len(Order(m))}
		}
		for _, module := range f.modules() {
			want := outline(whole, module)
			if got := outline(headers, module); !reflect.DeepEqual(got, want) {
				t.Errorf("%s from its headers is %v, want %v", module, got, want)
			}
			if got := outline(random, module); !reflect.DeepEqual(got, want) {
				t.Errorf("%s made up is %v, want %v", module, got, want)
			}
		}
		if !slices.Equal(headers.Unused(), whole.Unused()) {
			t.Errorf("the headers alone leave %v unused, want %v", headers.Unused(), whole.Unused())
		}
	})
}

func TestEveryTensorIsCheckedFromItsHeader(t *testing.T) {
	eachFixture(t, func(t *testing.T, f fixture) {
		module, all := f.modules()[len(f.products)-1], entriesOf(f.file)
		if stackOf(module) != "" {
			t.Skip("package model checks stacks")
		}
		maps.DeleteFunc(all, func(name string, _ entry) bool { return !strings.HasPrefix(name, module+".") })
		m := must(f.matrix(must(openFileOf(t, f.format, all.encode(), false)), module))
		for _, read := range m.(*packed).tensors {
			e := all[read.name]
			longer := append([]int{2}, e.shape...)
			for says, change := range map[string]entry{
				"has shape [2":  {e.dtype, longer, slices.Repeat(e.data, 2)},
				"has type BOOL": {"BOOL", []int{len(e.data)}, e.data},
				"lacks tensor":  {},
			} {
				_, err := f.matrix(must(openFileOf(t, f.format, all.with(entries{read.name: change}).encode(), true)), module)
				if !errors.Is(err, ErrDamaged) || !strings.Contains(err.Error(), says) || !strings.Contains(err.Error(), `"`+read.name+`"`) {
					t.Errorf("%s: got %v, want %q", read.name, err, says)
				}
			}
		}
	})
}

// FuzzModule reads a module of a fixture, whose config, header and data may be changed.
func FuzzModule(f *testing.F) {
	for _, fix := range allFixtures() {
		var config struct {
			Settings object `json:"quantization_config"`
		}
		must(0, ReadJSON(filepath.Join(fix.dir, "config.json"), &config))
		module, own := fix.modules()[len(fix.products)-1], entries{}
		for name, e := range entriesOf(fix.file) {
			if strings.HasPrefix(name, module+".") {
				own[name] = e
			}
		}
		f.Add(string(must(json.Marshal(config.Settings))), own.encode(), module, uint8(len(fix.products[module])), uint8(fix.cols(module)))
	}
	f.Fuzz(func(t *testing.T, config string, file []byte, module string, rows, cols uint8) {
		var source Source
		var m Matrix
		format, err := detect(config)
		if err == nil {
			source, err = openFileOf(t, format, file, false)
		}
		if err == nil {
			m, err = source.Matrix(module, max(1, int(rows)), max(1, int(cols)))
		}
		if err == nil {
			_, err = Floats(m)
		}
		checkRefusal(t, err)
	})
}
