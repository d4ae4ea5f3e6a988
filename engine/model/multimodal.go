package model

import (
	"cmp"
	"slices"
	"strings"

	"github.com/llmd/llmd/quant"
)

// wrapper is a multimodal model_type, whose text_config describes a family's model.
type wrapper struct{ name, class string }

const textOnlyNote = "The checkpoint is multimodal, and only its text model is loaded: requests with images, video or audio are refused."

// unwrapped returns the family as the top of a multimodal config names it.
func (f family) unwrapped() family {
	f.name, f.classes, f.nested = f.wrapper.name, []string{f.wrapper.class}, true
	return f
}

// readNested reads text_config, and returns its keys. As in transformers, only a few keys at the top count.
func (c *config) readNested() (map[string]any, error) {
	file := struct {
		Text       *config `json:"text_config"`
		Tied       *bool   `json:"tie_word_embeddings"`
		DType      string  `json:"dtype"`
		TorchDType string  `json:"torch_dtype"`
		EOS        tokens  `json:"eos_token_id"`
	}{Text: c}
	var keys struct {
		Text map[string]any `json:"text_config"`
	}
	if err := quant.ReadJSON(c.path, &file, &keys); err != nil {
		return nil, err
	}
	if file.Tied != nil {
		c.Tied = c.Tied || *file.Tied // a head that is stored is used in any case
	}
	c.DType, c.EOS = cmp.Or(file.DType, file.TorchDType, c.DType), append(c.EOS, file.EOS...)
	return keys.Text, nil
}

// naming is what a checkpoint has in place of "model." and "lm_head".
type naming struct{ body, head string }

// namings holds a text model's own, then those of transformers 5 and 4 within a multimodal model.
var namings = []naming{{"model.", "lm_head"}, {"model.language_model.", "lm_head"}, {"language_model.model.", "language_model.lm_head"}}

func namingOf(source quant.Source, c *config) naming {
	if i := slices.IndexFunc(namings, func(n naming) bool { return source.Has(n.body + "norm") }); i >= 0 {
		return namings[i]
	} else if c.family.nested {
		return namings[1]
	}
	return namings[0]
}

// stored returns the checkpoint's name for one of a text model's modules.
func (n naming) stored(module string) string {
	if rest, inBody := strings.CutPrefix(module, "model."); inBody {
		return n.body + rest
	} else if module == "lm_head" {
		return n.head
	}
	return module
}
