package quant

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
)

// method is a family of checkpoint formats, with the settings of one model.
type method interface {
	// quantises reports whether the settings call for a module to be packed. Writers
	// are loose with their skip lists, so a real checkpoint goes by its tensors.
	quantises(module string) (bool, error)
	// matrix checks a packed module's headers, and says how to read it.
	matrix(m *module) *packed
}

// methods holds each quant_method's name in a sentence, and the reader of its settings.
var methods = map[string]struct {
	title string
	parse func(settings) (method, error)
}{
	"awq":                {"AWQ", parseAWQ},
	"bitsandbytes":       {"bitsandbytes", parseBitsAndBytes},
	"compressed-tensors": {"compressed-tensors", parseCompressed},
	"fbgemm_fp8":         {"FBGEMM", parseFBGEMM},
	"fp8":                {"FP8", parseFP8},
	"gptq":               {"GPTQ", parseGPTQ},
	"hqq":                {"HQQ", parseHQQ},
	"modelopt":           {"ModelOpt", parseModelOpt},
	"mxfp4":              {"MXFP4", parseMXFP4},
}

// Methods lists the values of quant_method that can be loaded.
func Methods() []string { return slices.Sorted(maps.Keys(methods)) }

// Format is how a checkpoint's weights are stored. The zero Format is unquantised.
type Format struct {
	// Method is one of [Methods], or empty.
	Method string

	method method
	// weightFile is the name that an old GPTQ checkpoint gives its weights.
	weightFile string
}

// Declaration holds the keys of config.json that announce a quantised checkpoint.
type Declaration struct {
	Quantization *object `json:"quantization_config"`
	Compression  *object `json:"compression_config"`
	MLX          *object `json:"quantization"`
	Text         struct {
		Quantization *object `json:"quantization_config"`
	} `json:"text_config"`
}

// object is a JSON object. Its values keep their text, and so the order of their keys.
type object map[string]json.RawMessage

// sideFiles are where some tools put the settings instead, with the tool's method.
var sideFiles = [][2]string{{"quantize_config.json", "gptq"}, {"quant_config.json", "awq"}, {"hf_quant_config.json", "modelopt"}}

// Detect returns the format that the config at this path, or a side file next to it, declares.
func (d Declaration) Detect(configPath string) (Format, error) {
	if keys := cmp.Or(d.Quantization, d.Text.Quantization, d.Compression, d.MLX); keys != nil {
		return settings{configPath, *keys}.format("")
	}
	for _, side := range sideFiles {
		if s := (settings{path: filepath.Join(filepath.Dir(configPath), side[0])}); exists(s.path) {
			if err := ReadJSON(s.path, &s.keys); err != nil {
				return Format{}, err
			}
			return s.format(side[1])
		}
	}
	return Format{}, nil
}

// settings is a quantization_config, and the file that holds it.
type settings struct {
	path string
	keys object
}

func (s settings) format(implied string) (Format, error) {
	var keys struct {
		Method string `json:"quant_method"`
	}
	if err := s.decode(&keys); err != nil {
		return Format{}, err
	}
	name := strings.ToLower(cmp.Or(keys.Method, implied))
	switch {
	case name == "" && s.keys["quant_algo"] != nil, name == "modelopt_fp4":
		name = "modelopt"
	case name == "" && (s.keys["load_in_8bit"] != nil || s.keys["load_in_4bit"] != nil):
		name = "bitsandbytes"
	case name == "compressed_tensors":
		name = "compressed-tensors"
	}
	known, ok := methods[name]
	if !ok {
		return Format{}, Errorf(ErrUnsupported, "%s says that the model is quantised with %.50q, which llmd cannot load; use an unquantised checkpoint, or one made with %s",
			s.path, cmp.Or(keys.Method, "an unnamed method"), either(Methods()))
	}
	parsed, err := known.parse(s)
	if err != nil {
		return Format{}, err
	}
	f := Format{Method: name, method: parsed}
	if g, ok := parsed.(*gptq); ok {
		f.weightFile = g.weightFile()
	}
	return f, nil
}

func (s settings) decode(target any) error {
	text, _ := json.Marshal(s.keys)
	err := json.Unmarshal(text, target)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		return s.invalid("%.200s holds a value of the wrong type (%.50s)", wrong.Field, wrong.Value)
	} else if err != nil {
		return s.invalid("%.300v", err)
	}
	return nil
}

func (s settings) invalid(format string, args ...any) error {
	return Errorf(ErrDamaged, "%s has invalid quantisation settings: %s; correct it or download it again", s.path, fmt.Sprintf(format, args...))
}

// unsupported refuses a variant, and says which ones can be read.
func (s settings) unsupported(variant, supported string) error {
	return Errorf(ErrUnsupported, "%s declares %s, which llmd cannot load; use a checkpoint with %s", s.path, variant, supported)
}

// maxGroup is above any model's width.
const maxGroup = 1 << 20

// checkGroup checks a group size, where -1 stands for the whole row.
func (s settings) checkGroup(size int) error {
	switch {
	case size == 0 || size < -1 || size > maxGroup:
		return s.invalid("the group size is %d, and must be -1 or from 1 to %d", size, maxGroup)
	case size > 0 && size%16 != 0:
		return s.unsupported(fmt.Sprintf("groups of %d", size), "groups of a multiple of 16")
	}
	return nil
}

// either lists choices as "a, b or c".
func either[T any](choices []T) string {
	text := fmt.Sprint(choices[0])
	for i, choice := range choices[1:] {
		separator := ", "
		if i == len(choices)-2 {
			separator = " or "
		}
		text += separator + fmt.Sprint(choice)
	}
	return text
}
