package modelfiles

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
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

const (
	// sampleBytes are taken from the middle of each tensor.
	sampleBytes    = 512
	maxHeaderBytes = 100 << 20
)

// Fingerprint returns a digest of each file that the weights come from, by name. It covers
// the settings, the headers and a sample of every tensor: enough to tell a model from a
// fine-tune of it, without reading either. firstGGUF is empty unless the model is in that format.
func (h *Held) Fingerprint(firstGGUF string) (map[string]string, error) {
	if firstGGUF != "" {
		return h.fingerprintGGUF(gguf.Parts(filepath.Base(firstGGUF)))
	}
	digests := map[string]string{}
	for name, f := range h.files {
		digest := sha256.New()
		if strings.HasSuffix(name, ".safetensors") {
			if err := f.sample(digest); err != nil {
				return nil, explain(filepath.Join(h.dir, name), err)
			}
		} else if f.text != nil && name != "generation_config.json" {
			digest.Write(canonical(f.text))
		} else {
			continue
		}
		digests[name] = hex.EncodeToString(digest.Sum(nil))
	}
	return digests, nil
}

// fingerprintGGUF goes by the parts' numbers, since a copy may have any name.
func (h *Held) fingerprintGGUF(parts []string) (map[string]string, error) {
	digests := map[string]string{}
	for i, name := range parts {
		digest, err := sha256.New(), os.ErrNotExist
		if f := h.files[name]; f != nil {
			err = f.sampleGGUF(digest)
		}
		if err != nil {
			return nil, explain(filepath.Join(h.dir, name), err)
		}
		digests[fmt.Sprint("GGUF file ", i+1)] = hex.EncodeToString(digest.Sum(nil))
	}
	return digests, nil
}

// canonical makes JSON the same however it was saved.
func canonical(text []byte) []byte {
	var value any
	if json.Unmarshal(bytes.TrimPrefix(text, []byte("\ufeff")), &value) != nil {
		return text
	}
	text, _ = json.Marshal(value) // it came from JSON
	return text
}

func (f *file) sample(to io.Writer) error {
	file, err := os.Open(procPath(f.handle))
	if err != nil {
		return err
	}
	defer file.Close()
	var size uint64
	if err := binary.Read(file, binary.LittleEndian, &size); err != nil {
		return err
	} else if size > maxHeaderBytes {
		return errors.New("it is not a safetensors file")
	}
	var tensors map[string]struct {
		Offsets [2]int64 `json:"data_offsets"`
	}
	header, err := io.ReadAll(io.TeeReader(io.LimitReader(file, int64(size)), to))
	if err = errors.Join(err, json.Unmarshal(header, &tensors)); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		from, end := tensors[name].Offsets[0], tensors[name].Offsets[1]
		if _, err := io.Copy(to, middle(file, 8+int64(size)+from, end-from)); err != nil {
			return err
		}
	}
	return nil
}

func (f *file) sampleGGUF(to io.Writer) error {
	file, err := os.Open(procPath(f.handle))
	if err != nil {
		return err
	}
	defer file.Close()
	header, err := gguf.Read(file, f.info.Size())
	if err != nil {
		return err
	}
	headerBytes := f.info.Size()
	var samples []io.Reader
	for _, t := range header.Tensors {
		headerBytes, samples = min(headerBytes, t.Start), append(samples, middle(file, t.Start, t.Bytes))
	}
	_, err = io.Copy(to, io.MultiReader(append(samples, io.NewSectionReader(file, 0, headerBytes))...))
	return err
}

// middle returns the sample of a tensor.
func middle(file *os.File, start, size int64) io.Reader {
	length := max(0, min(sampleBytes, size))
	return io.NewSectionReader(file, start+(size-length)/2, length)
}
