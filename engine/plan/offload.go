package plan

import (
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/dustin/go-humanize/english"

	"github.com/llmd/llmd/engine/model"
	"github.com/llmd/llmd/engine/op"
)

const (
	// AutoCPUMoE is the [Options.CPUMoE] that takes the fewest layers with which the model fits.
	AutoCPUMoE = -1
	// offloadStepTokens gives each expert enough rows, and keeps a step on the CPU from stalling other streams for long.
	offloadStepTokens = 1024
	// mailboxBytes holds the words by which a card and its CPU take turns.
	mailboxBytes = alignment
)

// HostCPU describes the processor beside a card. Its zero value is an unknown one.
type HostCPU struct {
	FreeBytes int64
	Threads   int
}

// RAM is what a card's worker holds in the host's memory, for the experts that run on the CPU.
type RAM struct {
	WeightBytes, BufferBytes, WeightBytesPerToken int64
}

// TotalBytes returns the weights and the buffers.
func (r RAM) TotalBytes() int64 { return r.WeightBytes + r.BufferBytes }

// Offload lays out the experts that one rank runs on the CPU.
type Offload struct {
	// Program has just those ops. Arena has their scratch, and the threads'.
	Program *op.Program
	Arena   CPUArena
	// Shared is pinned memory that starts with the mailbox. A step's rows cross in it, in float32.
	In, RouterIn, Out Region
	SharedBytes       int64
}

// PlaceOffload returns nil for a program that has all its experts on the card.
func PlaceOffload(program *op.Program, p *Plan) *Offload {
	o, width := &Offload{Program: &op.Program{}, SharedBytes: mailboxBytes}, 0
	for _, each := range program.Ops {
		if e, ok := each.(op.Experts); ok && e.InRAM {
			e.InRAM, width = false, max(width, e.In.Width)
			o.Program.Ops = append(o.Program.Ops, e)
		}
	}
	if width == 0 {
		return nil
	}
	o.Arena.Experts = placeCPUExperts(o.Program.Ops, p.MaxStepTokens, p.DType, taker(&o.Arena.Bytes))
	o.Arena.Scratch = taker(&o.Arena.Bytes)(p.Device.CPU.Threads, cpuScratchBytes)
	for _, r := range []*Region{&o.In, &o.RouterIn, &o.Out} {
		*r = taker(&o.SharedBytes)(p.MaxStepTokens, 4*int64(width))
	}
	return o
}

func mixtures(program *op.Program) (at []int) {
	for i, o := range program.Ops {
		if _, ok := o.(op.Experts); ok {
			at = append(at, i)
		}
	}
	return at
}

// offloaded puts the experts of that many layers in RAM. They are spaced evenly, which relieves every stage of a pipeline.
func offloaded(program *op.Program, layers int) *op.Program {
	at := mixtures(program)
	for i := range layers {
		e := program.Ops[at[i*len(at)/layers]].(op.Experts)
		e.InRAM = true
		program.Ops[at[i*len(at)/layers]] = e
	}
	return program
}

// cpuMoE returns the number of layers that the options put in RAM.
func (o Options) cpuMoE(program *op.Program, t target) (int, error) {
	layers := len(mixtures(program))
	switch {
	case o.CPUMoE <= 0:
		return 0, nil
	case layers == 0:
		return 0, refuse("--n-cpu-moe", o.CPUMoE, "does not apply, as the model has no experts; leave it out, or use auto")
	case t.kind() == CPU:
		return 0, refuse("--n-cpu-moe", o.CPUMoE, "does not apply, as the whole model runs on the CPU; leave it out, or use auto")
	case slices.ContainsFunc(t.devices, func(d Device) bool { return d.CPU.Threads == 0 }):
		return 0, refuse("--n-cpu-moe", o.CPUMoE, "needs the host's cores and RAM, which could not be found; see `llmctl doctor`")
	}
	return min(o.CPUMoE, layers), nil
}

// placeRAM gives the ranks of each host equal shares of its cores, and sizes what they hold in its memory.
func (pl *planner) placeRAM() {
	for rank, program := range pl.programs {
		part, neighbours := &pl.base.Ranks[rank], 0
		for _, d := range pl.devices {
			if d.Host == part.Device.Host {
				neighbours++
			}
		}
		part.Device.CPU.Threads = max(1, part.Device.CPU.Threads/neighbours)
		if o := PlaceOffload(program, pl.base.For(rank)); o != nil {
			image := PlaceWeights(o.Program, pl.base.DType, PackingFor(CPU))
			part.RAM = RAM{image.Bytes, o.Arena.Bytes + o.SharedBytes, image.Bytes - image.unchosen}
		}
	}
}

// RAMOn returns what the experts take of one host's memory.
func (p *Plan) RAMOn(host int) (bytes int64) {
	for _, part := range p.Parts() {
		if part.Device.Host == host {
			bytes += part.RAM.TotalBytes()
		}
	}
	return bytes
}

func (p *Plan) checkRAM() error {
	for rank, part := range p.Ranks {
		if d := part.Device; p.RAMOn(d.Host) > d.CPU.FreeBytes {
			return &DoesNotFitError{Plan: *p.seenBy(rank), Available: d.CPU.FreeBytes, RAMOnly: true, limit: "the free RAM"}
		}
	}
	return nil
}

func (p *Plan) noteRAM(whole *op.Program) {
	if p.CPUMoE == 0 {
		return
	}
	var bytes int64
	for _, part := range p.Parts() {
		bytes += part.RAM.TotalBytes()
	}
	p.note("The experts of %d of %s run on the CPU (--n-cpu-moe), in %s of RAM. That is much slower than the card.",
		p.CPUMoE, english.Plural(len(mixtures(whole)), "layer", ""), size(bytes))
}

// layersForRAM counts the layers whose experts could leave a card.
func (c chooser) layersForRAM() int {
	if c.devices[0].Kind == CPU {
		return 0
	}
	return len(mixtures(c.m.Program(c.m.MaxContext)))
}

// fewestInRAM resolves [AutoCPUMoE]: it finds the fewest layers that leave the cards room for a useful context.
func (c chooser) fewestInRAM() (*Plan, error) {
	trial := c
	trial.terse = true
	c.o.CPUMoE = sort.Search(c.layersForRAM(), func(n int) bool {
		trial.o.CPUMoE = n
		p, err := trial.choose()
		if tooBig, ok := errors.AsType[*DoesNotFitError](err); ok {
			return tooBig.RAMOnly
		}
		return err != nil || c.isUseful(p)
	})
	return c.choose()
}

// expertsToRAM returns the flag that makes a model fit by moving experts, or "" if none does.
func expertsToRAM(m *model.Model, t target, o Options) string {
	if t.kind() == CPU || len(mixtures(m.Program(m.MaxContext))) == 0 {
		return ""
	}
	o.CPUMoE, o.TensorParallel, o.PipelineParallel = AutoCPUMoE, t.width, t.shape().stages
	p, err := chooser{m: m, o: o, devices: t.devices, fixed: true, terse: true}.choose()
	if err != nil {
		return ""
	}
	return fmt.Sprint("--n-cpu-moe ", p.CPUMoE)
}

func (p *Plan) describeRAMNeed() string {
	return fmt.Sprintf("the experts of %s need %s of RAM", english.Plural(p.CPUMoE, "layer", ""), size(p.RAMOn(p.Device.Host)))
}
