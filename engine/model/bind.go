package model

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// binder fills a struct's tagged fields from a source, and those of the structs that it embeds. The tags are:
//
//	weight  the module's name; braces list modules to stack; on a struct or a slice, the prefix of its fields or numbered items
//	shape   the names of the rows' and the columns' sizes, or of a norm's length, or of each dimension of a vector's tensor
//	cut     how ranks may share the matrix
//	bias    the switch that gives the matrix a bias
//	fused   the one module that holds the stack, where the switch "fused" is on
//	if      the switch without which the field stays nil
//	unless  the field that takes this one's place, if it is already set
//	tied    the module that stands in when embeddings are tied and this one is not stored
//	lookup  marks a table whose rows are looked up
//	plain   marks a norm that stores its scale, where the switch "zeroCentred" makes the others store it less 1
//	scales  the attention module whose cache scales an [op.Attention] gets
type binder struct {
	source quant.Source
	config *config
	naming naming
	sizes  map[string]count
	on     switches
	random bool

	matrices   map[string]*op.Matrix
	values     map[quant.DType]int64 // in matrices, by stored type
	parameters int64
	// notes are sentences on how the weights will run.
	notes map[string]bool
}

// switches turn on a family's optional weights.
type switches map[string]bool

var cuts = map[string]op.Cut{"rows": op.CutRows, "heads": op.CutHeads, "columns": op.CutColumns}

func newBinder(source quant.Source, c *config) *binder {
	return &binder{
		source: source, config: c, naming: namingOf(source, c), matrices: map[string]*op.Matrix{}, values: map[quant.DType]int64{}, notes: map[string]bool{},
		sizes: map[string]count{
			"vocab": c.Vocab, "hidden": c.Hidden, "inner": c.Inner,
			"head": *c.HeadDim, "heads": c.Heads, "queries": c.Heads * *c.HeadDim, "keys": *c.KVHeads * *c.HeadDim,
		},
	}
}

func (b *binder) bind(weights any, on switches) error {
	b.on = on
	return b.fields(reflect.ValueOf(weights).Elem(), "")
}

// bindAt binds a part of a layer, with the switches that are already on.
func (b *binder) bindAt(weights any, prefix string) error {
	return b.fields(reflect.ValueOf(weights).Elem(), prefix)
}

func (b *binder) fields(v reflect.Value, prefix string) error {
	for i := range v.NumField() {
		field, tag := v.Field(i), v.Type().Field(i).Tag
		if v.Type().Field(i).Anonymous {
			if err := b.fields(field, prefix); err != nil {
				return err
			}
		}
		if attention := tag.Get("scales"); attention != "" {
			if err := b.cacheScales(field.Addr().Interface().(*op.Attention), prefix+attention); err != nil {
				return err
			}
		}
		if tag.Get("weight") == "" || tag.Get("if") != "" && !b.on[tag.Get("if")] {
			continue
		}
		if other := tag.Get("unless"); other != "" && !v.FieldByName(other).IsZero() {
			continue
		}
		name := prefix + b.naming.stored(tag.Get("weight"))
		var err error
		switch target := field.Addr().Interface().(type) {
		case **op.Matrix:
			if module := tag.Get("fused"); module != "" && b.on["fused"] {
				*target, err = b.fused(prefix+module, tag)
			} else {
				*target, err = b.matrix(name, tag)
			}
		case **op.Vector:
			*target = &op.Vector{Name: name}
			err = b.extend(*target, name, b.shape(tag)...)
		case *op.Norm:
			err = b.norm(target, name, tag)
		case **op.Norm:
			*target = new(op.Norm)
			err = b.norm(*target, name, tag)
		default:
			if field.Kind() == reflect.Struct {
				err = b.fields(field, name+".")
				break
			}
			for j := 0; j < field.Len() && err == nil; j++ {
				err = b.fields(field.Index(j), fmt.Sprintf("%s.%d.", name, j))
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (b *binder) matrix(name string, tag reflect.StructTag) (*op.Matrix, error) {
	if twin := b.naming.stored(tag.Get("tied")); twin != "" && b.config.Tied && !b.source.Has(name) && (b.source.Has(twin) || b.matrices[twin] != nil) {
		name = twin
	}
	if m := b.matrices[name]; m != nil {
		return m, nil
	}
	rowSizes, colSize, _ := strings.Cut(tag.Get("shape"), " ")
	m := &op.Matrix{Name: name, Cols: int(b.sizes[colSize]), Cut: cuts[tag.Get("cut")]}
	if b.on[tag.Get("bias")] {
		m.Bias = &op.Vector{Name: name + ".bias"}
	}
	read := b.source.Matrix
	if tag.Get("lookup") != "" {
		read = b.source.Table
	}
	modules := expand(name)
	for i, module := range modules {
		rows := int(b.sizes[expand(rowSizes)[i]])
		part, err := read(module, rows, m.Cols)
		if err == nil && m.Bias != nil {
			err = b.extend(m.Bias, module+".bias", rows)
		}
		if err != nil {
			return nil, err
		}
		m.Rows, m.Parts = m.Rows+rows, append(m.Parts, part)
		if slices.Index(modules, module) == i {
			b.values[part.Layout().Code] += int64(rows * m.Cols)
			b.parameters += int64(rows * m.Cols)
		}
	}
	b.matrices[name] = m
	return m, nil
}

// fused cuts one module into the parts of a stack, so that nothing later can tell the two apart.
func (b *binder) fused(module string, tag reflect.StructTag) (*op.Matrix, error) {
	rowSizes, colSize, _ := strings.Cut(tag.Get("shape"), " ")
	m := &op.Matrix{Name: module, Cols: int(b.sizes[colSize]), Cut: cuts[tag.Get("cut")]}
	var parts []quant.Slice
	for _, size := range expand(rowSizes) {
		parts = append(parts, quant.Slice{Row: m.Rows, Rows: int(b.sizes[size]), Cols: m.Cols})
		m.Rows += int(b.sizes[size])
	}
	whole, err := b.source.Matrix(module, m.Rows, m.Cols)
	if err != nil {
		return nil, err
	}
	for _, part := range parts {
		m.Parts = append(m.Parts, quant.Cut(whole, part))
	}
	b.values[whole.Layout().Code] += int64(m.Rows * m.Cols)
	b.parameters += int64(m.Rows * m.Cols)
	return m, nil
}

func (b *binder) cacheScales(a *op.Attention, module string) (err error) {
	a.KeyScales, a.ValueScales, err = b.source.CacheScales(module, a.KVHeads)
	return err
}

func (b *binder) norm(n *op.Norm, module string, tag reflect.StructTag) error {
	*n = op.Norm{Scale: &op.Vector{Name: module + ".weight"}, Eps: b.config.Eps}
	err := b.extend(n.Scale, n.Scale.Name, b.shape(tag)...)
	// GGUF files have added the 1. Random norms are 1 already, and at 2 a deep model amplifies every rounding.
	whole := b.random || b.config.format.Method == quant.MethodGGUF
	if b.on["zeroCentred"] && tag.Get("plain") == "" && !whole {
		n.Scale = derive(n.Scale, func(stored []float32, i int) float32 { return 1 + stored[i] })
	}
	return err
}

func (b *binder) shape(tag reflect.StructTag) (shape []int) {
	for size := range strings.FieldsSeq(tag.Get("shape")) {
		shape = append(shape, int(b.sizes[size]))
	}
	return shape
}

func (b *binder) extend(v *op.Vector, name string, shape ...int) error {
	part, err := b.source.Vector(name, shape...)
	if err != nil {
		return err
	}
	_, length := part.Shape()
	v.Len, v.Parts = v.Len+length, append(v.Parts, part)
	b.parameters += int64(length)
	return nil
}

func (b *binder) commonestType() quant.DType {
	return slices.MaxFunc([]quant.DType{quant.BF16, quant.F16, quant.F32}, func(x, y quant.DType) int {
		return int(b.values[x] - b.values[y])
	})
}

// expand turns "a{b,c}d" into "abd" and "acd".
func expand(pattern string) []string {
	before, rest, _ := strings.Cut(pattern, "{")
	choices, after, _ := strings.Cut(rest, "}")
	names := strings.Split(choices, ",")
	for i := range names {
		names[i] = before + names[i] + after
	}
	return names
}
