package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/llmd/llmd/engine/op"
)

// shape is a tensor size and a pipeline size.
type shape struct{ width, stages int }

func (o Options) askedShape() shape {
	return shape{max(o.TensorParallel, 1), max(o.PipelineParallel, 1)}
}
func (s Split) shape() shape { return shape{s.Width(), s.Stages()} }
func (s shape) size() int    { return s.width * s.stages }

// leavesShapeOpen reports whether neither size was given.
func (o Options) leavesShapeOpen() bool { return o.TensorParallel == 0 && o.PipelineParallel == 0 }

func (s shape) flags() string { return s.inPlaceOf(shape{1, 1}) }

// inPlaceOf returns the flags that ask for this shape, and undo another.
func (s shape) inPlaceOf(other shape) string {
	var flags []string
	if s.width > 1 || other.width > 1 || s.size()*other.size() == 1 {
		flags = append(flags, fmt.Sprint("--tensor-parallel-size ", s.width))
	}
	if s.stages > 1 || other.stages > 1 {
		flags = append(flags, fmt.Sprint("--pipeline-parallel-size ", s.stages))
	}
	return strings.Join(flags, " ")
}

// check refuses a shape that leaves a rank with nothing to do.
func (s shape) check(whole *op.Program) error {
	if most := whole.MostRanks(); s.width > most {
		need := "an attention head"
		if slices.ContainsFunc(whole.Ops, func(o op.Op) bool { _, ok := o.(op.Experts); return ok }) {
			need += " and a whole group of every expert's weights"
		}
		return refuse("--tensor-parallel-size", s.width, "is more than the %d that this model allows, as each rank needs %s", most, need)
	}
	if s.stages > 1 && whole.Entangled() {
		return refuse("--pipeline-parallel-size", s.stages, "cannot serve this model, whose layers share caches or embeddings")
	}
	if layers := whole.Layers(); s.stages > layers {
		return refuse("--pipeline-parallel-size", s.stages, "is more than the model's %s, and each stage needs one", english.Plural(layers, "layer", ""))
	}
	return nil
}

// target is a device for each rank, in stages of the same width.
type target struct {
	devices []Device
	width   int
}

func (t target) shape() shape { return shape{t.width, len(t.devices) / t.width} }
func (t target) kind() Kind   { return t.devices[0].Kind }

func (t target) smallest() Device {
	return slices.MinFunc(t.devices, func(a, b Device) int { return cmp.Compare(a.TotalBytes, b.TotalBytes) })
}

// fullest returns the device with the least share of its memory free.
func (t target) fullest() Device {
	free := func(d Device) float64 { return float64(d.FreeBytes) / float64(max(d.TotalBytes, 1)) }
	return slices.MinFunc(t.devices, func(a, b Device) int { return cmp.Compare(free(a), free(b)) })
}

// roomForWeights is an upper bound, which rules a target out without the work of a plan.
func (t target) roomForWeights() (bytes int64) {
	for _, d := range t.devices {
		if bytes += d.FreeBytes / int64(t.ranksOn(d)); d.Kind == CUDA {
			bytes -= cudaReserve
		}
	}
	return bytes
}

func (t target) ranksOn(d Device) (ranks int) {
	for _, other := range t.devices {
		if other.Kind == d.Kind && other.Host == d.Host && other.Index == d.Index && other.UUID == d.UUID {
			ranks++
		}
	}
	return ranks
}

// label names one device among several.
func (d Device) label() string {
	label := "the CPU"
	if d.Kind == CUDA {
		label = fmt.Sprint("GPU ", d.Index)
	}
	if d.Host > 0 {
		label += fmt.Sprint(" of host ", d.Host)
	}
	return label
}

// noteSplit says how the model is shared out.
func (p *Plan) noteSplit() {
	if p.Split.Size() == 1 {
		return
	}
	var stages []string
	for ranks := range slices.Chunk(p.Ranks, p.Split.Width()) {
		var labels []string
		for _, part := range ranks {
			labels = append(labels, part.Device.label())
		}
		stage := english.WordSeries(slices.Compact(labels), "and")
		if p.Split.Width() > 1 {
			stage = strconv.Itoa(p.Split.Width()) + " ranks on " + stage
		}
		stages = append(stages, stage)
	}
	how := stages[0] + " share each layer"
	if len(stages) > 1 {
		for i, layers := range p.Split.Layers {
			stages[i] = english.Plural(layers, "layer", "") + " for " + stages[i]
		}
		how = strings.Join(stages, ", then ")
	}
	p.note("The model is split (%s): %s.", p.Split.shape().flags(), how)
}
