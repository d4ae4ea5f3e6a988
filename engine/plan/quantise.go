package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/quant"
)

// CheckTokens is the most tokens that the check of a lossy plan runs.
const CheckTokens = 128

// Lossy reports whether the plan adds a loss to the checkpoint, which a load must measure.
func (p *Plan) Lossy() bool { return p.Scheme != "" || p.CacheDType.Bits() == 8 }

// Program records the model's forward pass as this plan's rank runs it.
func (p *Plan) Program(m *model.Model) *op.Program { return p.Shard(p.Whole(m)) }

// Whole records the forward pass that the plan's ranks share.
func (p *Plan) Whole(m *model.Model) *op.Program {
	return offloaded(quantised(m.Program(p.MaxModelLen), p.Scheme), p.CPUMoE)
}

// Shard returns this plan's rank's part of a whole program.
func (p *Plan) Shard(whole *op.Program) *op.Program {
	return whole.Shard(p.Split.Width(), p.Split.Layers, p.Rank)
}

// quantised leaves the embeddings, routers and the head alone: they cost the most quality for their size.
func quantised(program *op.Program, scheme quant.Scheme) *op.Program {
	for i, o := range program.Ops {
		if experts, ok := o.(op.Experts); ok && scheme != "" {
			experts.GateUp, experts.Down = quantisedBank(*experts.GateUp, scheme), quantisedBank(*experts.Down, scheme)
			program.Ops[i] = experts
		}
		linear, ok := o.(op.Linear)
		if !ok || scheme == "" || linear.Out.Sampled {
			continue
		}
		m := *linear.Weight // the model's own serves other programs
		m.Exact, m.Parts = m.Parts, nil
		for i, part := range m.Exact {
			if i < len(m.Exact)-m.Delicate {
				part = scheme.Quantise(part)
			}
			m.Parts = append(m.Parts, part)
		}
		linear.Weight = &m
		program.Ops[i] = linear
	}
	return program
}

// spelling is a way to ask for quantised weights.
type spelling struct {
	// scheme is what it makes of a 16-bit checkpoint. Without one, it only names checkpoints.
	scheme quant.Scheme
	// methods are the checkpoints that it names, whatever their widths.
	methods []string
}

// spellings holds the values of -q beside the schemes' own names, as vLLM and Aphrodite have them.
var spellings = map[string]spelling{
	"awq":                {methods: []string{"awq"}},
	"awq_marlin":         {methods: []string{"awq"}},
	"gptq":               {methods: []string{"gptq"}},
	"gptq_marlin":        {methods: []string{"gptq"}},
	"compressed_tensors": {methods: []string{"compressed-tensors"}},
	"fbgemm_fp8":         {methods: []string{"fbgemm_fp8"}},
	"modelopt":           {methods: []string{"modelopt"}},
	"modelopt_fp4":       {methods: []string{"modelopt"}},
	"gguf":               {methods: []string{quant.MethodGGUF}},
	"mxfp4":              {methods: []string{"mxfp4"}},
	"hqq":                {methods: []string{"hqq"}},
	"bitsandbytes":       {quant.SchemeNF4, []string{"bitsandbytes"}},
}

var deepSpeedSchemes = map[int]quant.Scheme{4: quant.SchemeFP4, 6: quant.SchemeFP6, 8: quant.SchemeFP8, 12: quant.SchemeFP12}

// request is what the options ask of the weights. The zero value asks nothing.
type request struct {
	spelling
	// flags is how the user put it.
	flags string
}

func (o Options) request() (request, error) {
	r, err := o.requestByName()
	if err != nil {
		return r, err
	}
	for _, short := range []struct {
		set    bool
		flag   string
		scheme quant.Scheme
	}{
		{o.LoadIn8Bit, "--load-in-8bit", quant.SchemeInt8},
		{o.LoadIn4Bit, "--load-in-4bit", quant.SchemeInt4},
		{o.LoadInSmooth, "--load-in-smooth", quant.SchemeW8A8},
	} {
		switch {
		case !short.set:
		case r.flags == "" || r.scheme == short.scheme:
			r = request{spelling{scheme: short.scheme}, short.flag}
		case r.flags == "-q bitsandbytes": // a family, whose member the flag names
			if r = (request{spelling{scheme: short.scheme}, r.flags + " " + short.flag}); o.LoadIn4Bit && !o.LoadIn8Bit {
				r.scheme = quant.SchemeNF4
			}
		default:
			return r, &OptionError{short.flag, fmt.Sprintf("contradicts %s; use one of them", r.flags)}
		}
	}
	return r, nil
}

func (o Options) requestByName() (request, error) {
	typed := strings.ToLower(strings.TrimSpace(o.Quantization))
	name, flags := strings.ReplaceAll(typed, "-", "_"), "-q "+typed
	s, known := spellings[name]
	switch {
	case name == "deepspeedfp" && o.DeepSpeedFPBits == 0:
		return request{}, refuse("--quantization", o.Quantization, "needs a width; add --deepspeed-fp-bits 4, 6, 8 or 12")
	case name == "deepspeedfp":
		if s.scheme = deepSpeedSchemes[o.DeepSpeedFPBits]; s.scheme == "" {
			return request{}, refuse("--deepspeed-fp-bits", o.DeepSpeedFPBits, "must be 4, 6, 8 or 12")
		}
		return request{s, fmt.Sprint(flags, " --deepspeed-fp-bits ", o.DeepSpeedFPBits)}, nil
	case o.DeepSpeedFPBits != 0:
		return request{}, refuse("--deepspeed-fp-bits", o.DeepSpeedFPBits, "goes with -q deepspeedfp; add that, or leave it out")
	case name == "" || name == "none" || name == "auto":
		return request{}, nil
	case slices.Contains(quant.Schemes(), quant.Scheme(name)):
		s.scheme = quant.Scheme(name)
	case !known:
		var names []string
		for _, scheme := range quant.Schemes() {
			names = append(names, string(scheme))
		}
		return request{}, refuse("--quantization", o.Quantization,
			"is unknown; use one of %s, or leave it out: a quantised checkpoint needs no flag", strings.Join(names, ", "))
	}
	return request{s, flags}, nil
}

// scheme returns the scheme to apply at load, if any, and a sentence on what the options became.
func (o Options) scheme(m *model.Model) (quant.Scheme, string, error) {
	r, err := o.request()
	switch {
	case err != nil || r.flags == "":
		return "", "", err
	case m.Quantization != "" && (slices.Contains(r.methods, m.Quantization) || r.methods == nil && storesAs(m, r.scheme)):
		return "", fmt.Sprintf("%s changes nothing: the checkpoint is already quantised (%s), and runs as it is stored.", r.flags, m.Format), nil
	case m.Quantization != "":
		return "", "", &OptionError{r.flags, fmt.Sprintf(
			"contradicts the checkpoint, which is already quantised (%s); leave it out, or load the model's 16-bit checkpoint", m.Format)}
	case r.scheme == "" && m.Random && slices.Contains([]string{"awq", "gptq"}, r.methods[0]):
		r.scheme = quant.SchemeInt4 // a benchmark has no checkpoint to contradict, and this is their layout
	case r.scheme == "":
		return "", "", &OptionError{r.flags, fmt.Sprintf(
			"contradicts the checkpoint, which is not quantised (%s); load one in that format, or quantise this one with -q int4, -q int8 or -q fp8", m.DType)}
	}
	became := "quantises"
	if r.flags != "-q "+string(r.scheme) {
		became = fmt.Sprintf("became -q %s, which quantises", r.scheme)
	}
	return r.scheme, fmt.Sprintf("%s %s the layers as they load: %s. The embeddings and the head stay as they are.", r.flags, became, r.scheme.Describe()), nil
}

// storesAs reports whether a quantised checkpoint has weights of the kind that a scheme makes.
func storesAs(m *model.Model, s quant.Scheme) bool {
	for _, o := range m.Program(m.MaxContext).Ops {
		linear, ok := o.(op.Linear)
		if ok && slices.ContainsFunc(linear.Weight.Parts, func(part quant.Matrix) bool {
			// bitsandbytes' two tables go by all three of the 4-bit names.
			code := part.Layout().Code
			return code == s.Code() || code == quant.Table4 && s.Code().Bits() == 4
		}) {
			return true
		}
	}
	return false
}

// noteCache says where an 8-bit cache's scales come from.
func (p *Plan) noteCache(program *op.Program) {
	scaled := slices.ContainsFunc(program.Ops, func(o op.Op) bool {
		attend, ok := o.(op.Attend)
		return ok && attend.KeyScales != nil
	})
	switch {
	case scaled && p.CacheDType == quant.E4M3:
		p.note("The cache is %s, with the checkpoint's scales.", p.CacheDType)
	case scaled:
		p.note("The cache is %s; the checkpoint's cache scales serve only --kv-cache-dtype fp8.", p.CacheDType)
	case !p.CacheDType.Dense():
		p.note("The cache is %s, with a scale computed for each token and head.", p.CacheDType)
	}
}
