package quant

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxJSONBytes is the safetensors limit on a header, and serves for indexes and configs too.
const maxJSONBytes = 100_000_000

// maxKeys bounds the outermost object of a config or an index.
const maxKeys = 10_000

// openFile opens a file of a model and returns its size.
func openFile(path string) (*os.File, int64, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, 0, Errorf(ErrMissing, "%s is missing; check the path, or download the model again", path)
	case err != nil:
		return nil, 0, err
	case !info.Mode().IsRegular(): // opening a pipe would wait for ever
		return nil, 0, damaged(path, "is not a regular file")
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, err
	}
	const pointer = "version https://git-lfs"
	start := make([]byte, len(pointer))
	if n, _ := file.ReadAt(start, 0); string(start[:n]) == pointer {
		_ = file.Close()
		return nil, 0, Errorf(ErrMissing, "%s is a git-lfs pointer, not the file itself; run `git lfs pull` in its folder", path)
	}
	return file, info.Size(), nil
}

// ReadJSON decodes the object in one of a model's JSON files into each of the targets.
func ReadJSON(path string, targets ...any) error {
	file, size, err := openFile(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if size > maxJSONBytes {
		return damaged(path, "has %d bytes, over the limit of %d for a JSON file", size, maxJSONBytes)
	}
	text, err := io.ReadAll(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
	if err != nil {
		return err
	}
	var object map[string]json.RawMessage
	err = json.Unmarshal(text, &object)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + bytes.Count(text[:min(syntax.Offset, int64(len(text)))], []byte("\n"))
		return Errorf(ErrDamaged, "%s is not valid JSON at line %d (%v); correct it or download it again", path, line, err)
	} else if err != nil {
		return damaged(path, "does not hold a JSON object")
	}
	if len(object) > maxKeys {
		return damaged(path, "has %d keys, over the limit of %d", len(object), maxKeys)
	}
	// Decoding a key at a time lets the error name it.
	for _, key := range slices.Sorted(maps.Keys(object)) {
		member, _ := json.Marshal(map[string]json.RawMessage{key: object[key]})
		for _, target := range targets {
			if json.Unmarshal(member, target) != nil {
				return Errorf(ErrDamaged, "%s holds a value of the wrong type, %.200s; correct it or download it again", path, narrowed(member, key, object[key], target))
			}
		}
	}
	return nil
}

// narrowed takes a member that target refuses. Of an object, such as text_config, it keeps just the key at fault.
func narrowed(member []byte, key string, value json.RawMessage, target any) []byte {
	var inner map[string]json.RawMessage
	_ = json.Unmarshal(value, &inner) // any other value has no keys
	for _, name := range slices.Sorted(maps.Keys(inner)) {
		part, _ := json.Marshal(map[string]map[string]json.RawMessage{key: {name: inner[name]}})
		if json.Unmarshal(part, target) != nil {
			return part
		}
	}
	return member
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
