package quant

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"slices"
	"strings"
)

// Source hands out a model's weights by name, checked against the shapes that
// the model expects. No weight is read until a [Matrix] is.
type Source interface {
	// Matrix returns the weight of a module such as "lm_head".
	Matrix(module string, rows, cols int) (Matrix, error)
	// Table is Matrix for a module whose rows are looked up; see [Layout.CanLookUp].
	Table(module string, rows, cols int) (Matrix, error)
	// Vector returns a tensor such as "model.norm.weight", as one row whatever its shape.
	Vector(name string, shape ...int) (Matrix, error)
	// Unstack looks for tensors that hold count matrices, such as "experts.down_proj". If
	// there are any, matrix i can from then on be asked for as the module "name.i".
	Unstack(name string, count int) (found bool, err error)
	// CacheScales returns an attention module's scales for an E4M3 cache, one for each KV head, or nils.
	CacheScales(module string, heads int) (keys, values []float32, err error)
	// Has reports whether a module's weight is stored.
	Has(module string) bool
	// Unused lists, in order, the stored tensors that have not been asked for.
	Unused() []string
	// Describe sums up the format of the matrices that have been asked for, as in "AWQ, 4 bits, groups
	// of 128", or returns "" for an unquantised one. The notes are sentences on how they will run.
	Describe() (format string, notes []string, err error)
	// Close ends all reading.
	Close() error
}

type checkpoint struct {
	path, configName string
	format           Format
	files            []*os.File
	tensors          map[string]*tensor
	used             map[string]bool
	memory           mappings
	// headersOnly puts stand-ins in place of the settings that tensors hold.
	headersOnly bool
	// madeUp is the dense type of a checkpoint that has no files.
	madeUp DType

	// weights counts the packed weights by their descriptions.
	weights map[string]int
	notes   []string
	// leftDense is the first dense module that the settings call packed.
	leftDense string
}

func newCheckpoint(path string, f Format) *checkpoint {
	return &checkpoint{path: path, configName: "config.json", format: f, tensors: map[string]*tensor{}, used: map[string]bool{}, weights: map[string]int{}}
}

// Open reads the headers of the checkpoint in a folder, or of one .safetensors
// file. Naming one shard of several opens them all. Some formats keep settings in
// small tensors; headersOnly leaves those unread, and gives matrices that serve
// only for planning.
func (f Format) Open(path string, headersOnly bool) (Source, error) {
	c := newCheckpoint(path, f)
	c.headersOnly = headersOnly
	if err := c.open(); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

// packedMarks are the tensors that only a quantised module has.
var packedMarks = []string{".qweight", ".weight_packed", ".weight_blocks", ".W_q", ".weight_scale", ".weight_scale_inv", ".weight.absmax", ".weight.quant_map", ".SCB"}

// packedMark returns a tensor which shows that a module is quantised, or nil.
func (c *checkpoint) packedMark(module string) *tensor {
	for _, mark := range packedMarks {
		if t := c.tensors[module+mark]; t != nil {
			return t
		}
	}
	if t := c.tensors[module+".weight"]; t != nil && valueBytes[t.dtype] == 1 {
		return t
	}
	return nil
}

func (c *checkpoint) Matrix(module string, rows, cols int) (Matrix, error) {
	mark := c.packedMark(module)
	switch {
	case c.format.method == nil && mark != nil:
		return nil, Errorf(ErrUnsupported, "%s holds quantised tensors such as %q, but no quantization_config says how to read them; use the config.json that came with the weights", c.path, mark.name)
	case mark != nil:
		return c.packed(module, rows, cols)
	case c.format.method != nil:
		quantises, err := c.format.method.quantises(module)
		if err != nil {
			return nil, err
		} else if quantises && !c.Has(module) {
			return c.packed(module, rows, cols) // which names the tensor that is missing
		} else if quantises {
			c.leftDense = cmp.Or(c.leftDense, module)
		}
	}
	return c.dense(module+".weight", rows, cols, []int{rows, cols})
}

func (c *checkpoint) packed(name string, rows, cols int) (*packed, error) {
	m := &module{checkpoint: c, name: name, rows: rows, cols: cols}
	p := c.format.method.matrix(m)
	if m.err != nil {
		return nil, m.err
	}
	p.rows, p.cols, p.tensors, p.memory = rows, cols, m.mapped, &c.memory
	c.weights[p.describe()] += rows * cols
	return p, nil
}

func (c *checkpoint) Table(module string, rows, cols int) (Matrix, error) {
	if mark := c.packedMark(module); mark != nil {
		return nil, Errorf(ErrUnsupported, "the embedding table in %s is quantised (tensor %q), which llmd cannot load; use a checkpoint that leaves %s unquantised", mark.path, mark.name, module)
	}
	return c.dense(module+".weight", rows, cols, []int{rows, cols})
}

func (c *checkpoint) Vector(name string, shape ...int) (Matrix, error) {
	return c.dense(name, 1, valuesIn(shape), shape)
}

func valuesIn(shape []int) int {
	count := 1
	for _, size := range shape {
		count *= size
	}
	return count
}

func (c *checkpoint) dense(name string, rows, cols int, shape []int) (Matrix, error) {
	if t := c.tensors[name]; t != nil && floatTypes[t.dtype] == "" {
		return nil, Errorf(ErrUnsupported, "tensor %q in %s has type %.20q, but llmd reads it only as %s; use another copy of the model", name, t.path, t.dtype, either(floats))
	}
	t, err := c.expect(name, floats, shape)
	if err != nil {
		return nil, err
	}
	return dense{t, floatTypes[t.dtype], rows, cols}, nil
}

// floats are the header's names for the dense types.
var floats = []string{"BF16", "F16", "F32"}

// expect returns a tensor that has one of these types and one of these shapes.
func (c *checkpoint) expect(name string, types []string, shapes ...[]int) (*tensor, error) {
	t := c.tensors[name]
	switch {
	case t == nil:
		return nil, Errorf(ErrDamaged, "%s lacks tensor %q, which %s calls for; %s", c.path, name, c.configName, SameModel)
	case !slices.Contains(types, t.dtype):
		return nil, Errorf(ErrDamaged, "tensor %q in %s has type %.20s, but %s calls for %s; %s", name, t.path, t.dtype, c.configName, either(types), SameModel)
	case !slices.ContainsFunc(shapes, func(shape []int) bool { return slices.Equal(t.shape, shape) }):
		return nil, Errorf(ErrDamaged, "tensor %q in %s has shape %v, but %s calls for %s; %s", name, t.path, t.shape, c.configName, either(shapes), SameModel)
	}
	c.used[name] = true
	return t, nil
}

// SameModel is the advice when a config and its weights disagree.
const SameModel = "check that the config and the weights come from the same model"

func (c *checkpoint) Has(module string) bool {
	return c.tensors[module+".weight"] != nil || c.packedMark(module) != nil
}

func (c *checkpoint) Unused() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(c.tensors)), func(name string) bool { return c.used[name] })
}

func (c *checkpoint) note(sentence string) {
	if !slices.Contains(c.notes, sentence) {
		c.notes = append(c.notes, sentence)
	}
}

func (c *checkpoint) Describe() (format string, notes []string, err error) {
	title := methods[c.format.Method].title
	kinds := slices.SortedFunc(maps.Keys(c.weights), func(a, b string) int {
		return cmp.Or(c.weights[b]-c.weights[a], strings.Compare(a, b))
	})
	switch {
	case len(kinds) == 0 && c.leftDense != "":
		return "", nil, Errorf(ErrDamaged, "the config declares %s, but %s holds only unquantised weights such as %q; if they were dequantised, remove the quantisation settings, and otherwise %s",
			title, c.path, c.leftDense+".weight", SameModel)
	case len(kinds) == 0:
		return "", c.notes, nil
	case len(kinds) == 1:
		return title + ", " + kinds[0], c.notes, nil
	}
	return title + ", mostly " + kinds[0], c.notes, nil
}

func (c *checkpoint) Close() error {
	err := c.memory.close()
	for _, file := range c.files {
		err = errors.Join(err, file.Close())
	}
	c.files = nil
	return err
}
