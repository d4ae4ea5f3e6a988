package model

import (
	"fmt"
	"slices"
	"strings"

	"github.com/llmd/llmd/quant"
)

// family is one model_type.
type family struct {
	name string
	// classes are the entries of "architectures" that generate text.
	classes []string
	// wrapper, if set, is the multimodal model that holds this one, and nested says that the config is one of those.
	wrapper wrapper
	nested  bool
	// defaults gives absent keys the values that transformers does.
	defaults func() *config
	// implements lists the keys of [neutral] that the family heeds.
	implements []string
	// neutral replaces entries of [neutral], or adds to them.
	neutral map[string][]any
	// resolve, if set, checks the family's own keys and reads its RoPE, in place of the usual way.
	resolve func(*config) error
	// ropeNames holds the family's own names for kinds of RoPE.
	ropeNames map[string]string
	build     func(*config, *binder) (network, error)
}

var families = []family{
	llamaFamily, mistralFamily, qwen2Family, qwen3Family, phi3Family, mixtralFamily, qwen3MoEFamily, gptOSSFamily, qwen35Family, qwen35MoEFamily,
	gemma3Family, gemma4Family, gemma4UnifiedFamily,
}

func (f family) isNamed(modelType string, classes []string) bool {
	generates := slices.ContainsFunc(classes, func(class string) bool { return slices.Contains(f.classes, class) })
	return modelType == f.name && len(classes) == 0 || generates && (modelType == f.name || modelType == "")
}

func findFamily(path, modelType string, classes []string) (family, error) {
	var supported []string
	for _, f := range families {
		if f.isNamed(modelType, classes) {
			return f, nil
		} else if f.wrapper.name != "" && f.unwrapped().isNamed(modelType, classes) {
			return f.unwrapped(), nil
		}
		supported = append(supported, f.classes[0])
	}
	if modelType == "" && len(classes) == 0 {
		return family{}, quant.Errorf(quant.ErrDamaged, "%s names no model_type or architectures; use the config.json that transformers writes", path)
	}
	name := fmt.Sprintf("model type %.80q", modelType)
	if len(classes) > 0 {
		name = fmt.Sprintf("architecture %.80q (%s)", classes[0], name)
	}
	return family{}, quant.Errorf(quant.ErrUnsupported, "llmd cannot run %s; it runs %s", name, strings.Join(supported, ", "))
}
