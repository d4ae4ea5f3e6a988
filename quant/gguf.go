package quant

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/llmd/llmd/quant/gguf"
)

// MethodGGUF is the method of a quantised GGUF file.
const MethodGGUF = "gguf"

// FindGGUF returns the first file of the GGUF model that path names, or "" if it names something else.
// A folder names its one GGUF model, unless it also has safetensors. A file needs no extension.
func FindGGUF(path string) (string, error) {
	entries, err := os.ReadDir(path + "/.") // which fails at once for a pipe
	if err != nil {
		if gguf.HasExtension(path) || hasGGUFMagic(path) {
			return gguf.Parts(path)[0], nil
		}
		return "", nil
	}
	var names []string
	for _, entry := range entries {
		if names = append(names, entry.Name()); strings.HasSuffix(entry.Name(), ".safetensors") {
			return "", nil
		}
	}
	switch models := gguf.Models(names); len(models) {
	case 0:
		return "", nil
	case 1:
		return gguf.Parts(filepath.Join(path, models[0]))[0], nil
	default:
		return "", Errorf(ErrUnsupported, "%s holds %d GGUF models; name the file to load, such as %s", path, len(models), filepath.Join(path, models[0]))
	}
}

func hasGGUFMagic(path string) bool {
	file, _, err := openFile(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	start, _ := io.ReadAll(io.LimitReader(file, int64(len(gguf.Magic))))
	return string(start) == gguf.Magic
}

// ReadGGUF returns the metadata of one GGUF file.
func ReadGGUF(path string) (gguf.Metadata, error) {
	file, header, err := openGGUFPart(path)
	if err != nil {
		return nil, err
	}
	return header.Metadata, file.Close()
}

func openGGUFPart(path string) (*os.File, *gguf.Header, error) {
	file, size, err := openFile(path)
	if err != nil {
		return nil, nil, err
	}
	header, err := gguf.Read(file, size)
	if err == nil {
		return file, header, nil
	}
	_ = file.Close()
	if errors.Is(err, gguf.ErrVariant) {
		err = Errorf(ErrUnsupported, "%s %v; use another copy of the model", path, err)
	} else if _, bad := errors.AsType[*gguf.FormatError](err); bad {
		err = damaged(path, "%v", err)
	}
	return nil, nil, err
}

// GGUF is the [Source] of a GGUF model. Its tensors keep their names.
type GGUF struct {
	*checkpoint
	types map[string]gguf.Type
	// noise, if set, makes up the weights.
	noise *random
}

// OpenGGUF reads the headers of a model, given its first file, whose metadata it returns.
func OpenGGUF(path string) (*GGUF, gguf.Metadata, error) {
	g := &GGUF{checkpoint: newCheckpoint(path, Format{}), types: map[string]gguf.Type{}}
	g.configName = "its metadata"
	metadata, err := g.addParts(gguf.Parts(path))
	if err != nil {
		_ = g.Close()
		return nil, nil, err
	}
	return g, metadata, nil
}

func (g *GGUF) addParts(paths []string) (first gguf.Metadata, _ error) {
	for i, path := range paths {
		file, header, err := openGGUFPart(path)
		if errors.Is(err, ErrMissing) && len(paths) > 1 && !exists(path) {
			return nil, Errorf(ErrMissing, "%s, part %d of %d, is missing; download it into the same folder", path, i+1, len(paths))
		} else if err != nil {
			return nil, err
		}
		if g.files = append(g.files, file); i == 0 {
			first = header.Metadata
		}
		number, _ := header.Metadata.Int("split.no")
		if count, _ := header.Metadata.Int("split.count"); number != i || max(count, 1) != len(paths) {
			return nil, Errorf(ErrDamaged, "%s is part %d of %d, but its name says otherwise; name the parts NAME-00001-of-%05d.gguf and so on", path, number+1, max(count, 1), max(count, 1))
		}
		for _, t := range header.Tensors {
			if other := g.tensors[t.Name]; other != nil {
				return nil, damaged(path, "holds tensor %.200q, and so does %s", t.Name, other.path)
			}
			g.types[t.Name] = t.Type
			g.tensors[t.Name] = &tensor{name: t.Name, path: path, file: file, dtype: t.Type.String(), shape: t.Shape, start: t.Start, end: t.Start + t.Bytes}
		}
	}
	if count, stated := first.Int("split.tensors.count"); stated && count != len(g.tensors) {
		return nil, damaged(paths[0], "counts %d tensors, but its parts hold %d", count, len(g.tensors))
	}
	return first, nil
}

// Randomise makes up the weights from now on, in the file's own types.
func (g *GGUF) Randomise() { g.noise = Format{}.Random(BF16).(*random) }

// Shape returns that of a tensor, or nil if there is none.
func (g *GGUF) Shape(name string) []int {
	if t := g.tensors[name]; t != nil {
		return t.shape
	}
	return nil
}

func (g *GGUF) Matrix(module string, rows, cols int) (Matrix, error) {
	return g.matrix(module, rows, cols, matrixSeed)
}

func (g *GGUF) Table(module string, rows, cols int) (Matrix, error) {
	return g.matrix(module, rows, cols, tableSeed)
}

// matrix uses the seed only for weights that it makes up.
func (g *GGUF) matrix(module string, rows, cols int, seed uint64) (Matrix, error) {
	name := module + ".weight"
	readable := append(slices.Clone(floats), slices.Sorted(maps.Keys(blockTypes))...)
	if t := g.tensors[name]; t != nil && !slices.Contains(readable, t.dtype) {
		return nil, Errorf(ErrUnsupported, "tensor %q in %s has the type %s, which llmd cannot load; use a file whose types are %s", name, t.path, t.dtype, either(readable))
	}
	t, err := g.expect(name, readable, []int{rows, cols})
	if err != nil {
		return nil, err
	}
	kind, isPacked := blockTypes[t.dtype]
	if isPacked {
		g.weights[t.dtype] += rows * cols
	}
	switch {
	case isPacked && g.noise != nil:
		return g.noise.sample(seed, module, &packed{layout: kind.layout, rows: rows, cols: cols}), nil
	case isPacked:
		return blockMatrix{kind, t, g.types[name], rows, cols}, nil
	case g.noise != nil:
		return Convert(g.noise.dense(seed, module, rows, cols), floatTypes[t.dtype]), nil
	}
	return dense{t, floatTypes[t.dtype], rows, cols}, nil
}

func (g *GGUF) Vector(name string, shape ...int) (Matrix, error) {
	v, err := g.checkpoint.Vector(name, shape...)
	if err == nil && g.noise != nil {
		return g.noise.Vector(name, shape...)
	}
	return v, err
}

func (g *GGUF) Describe() (format string, notes []string, err error) {
	kinds := slices.SortedFunc(maps.Keys(g.weights), func(a, b string) int {
		return cmp.Or(g.weights[b]-g.weights[a], strings.Compare(a, b))
	})
	switch len(kinds) {
	case 0:
		return "", nil, nil
	case 1:
		return "GGUF, " + kinds[0], nil, nil
	}
	return fmt.Sprintf("GGUF, %s with %s", kinds[0], strings.Join(kinds[1:], ", ")), nil, nil
}
