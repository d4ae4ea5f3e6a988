package cpu

import (
	"errors"
	"os"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/kernels/simd"
)

// Offload runs the experts that a card's worker keeps in RAM. One goroutine at a time may use it.
type Offload struct {
	device *device
	placed *plan.Offload
	shared []byte
	layers []*simd.Program
	tokens []int32
}

// OpenOffload maps an earlier worker's image of the experts, or else reads them. Their rows will be in shared.
func OpenOffload(placed *plan.Offload, p *plan.Plan, shared []byte, image []*os.File, progress backend.Progress) (*Offload, error) {
	host := *p
	host.Device.Threads = p.Device.CPU.Threads
	o := &Offload{device: &device{plan: &host, layout: placed.Arena}, placed: placed, shared: shared, tokens: make([]int32, p.MaxStepTokens)}
	if err := o.device.start(placed.Program, image, progress); err != nil {
		return nil, errors.Join(err, o.Close())
	}
	for layer := range placed.Program.Ops {
		o.layers = append(o.layers, simd.NewProgram(o.device.pool, p.MaxStepTokens, 0))
		if err := o.lower(layer, o.layers[layer], false); err != nil {
			return nil, errors.Join(err, o.Close())
		}
	}
	return o, nil
}

func (o *Offload) lower(layer int, program *simd.Program, exact bool) error {
	e := o.placed.Program.Ops[layer].(op.Experts)
	rows := func(r plan.Region) simd.Rows {
		return simd.Rows{Data: simd.View[float32](o.shared[r.Offset:][:r.Bytes]), Width: e.In.Width}
	}
	routerIn := o.placed.RouterIn
	if e.RouterIn == e.In {
		routerIn = o.placed.In
	}
	return (&lowering{device: o.device, program: program, exact: exact}).mixture(e.Mixture, rows(o.placed.Out), rows(o.placed.In), rows(routerIn))
}

// Run takes that many rows through one of the layers. With exact, it reads the checkpoint's own weights.
func (o *Offload) Run(layer, rows int, exact bool) error {
	program := o.layers[layer]
	if o.device.batch.Tokens = o.tokens[:rows]; exact {
		program = simd.NewProgram(o.device.pool, len(o.tokens), 0)
		defer program.Close()
		if err := o.lower(layer, program, true); err != nil {
			return err
		}
	}
	program.Run(&o.device.batch)
	return nil
}

// Info names the kernels.
func (o *Offload) Info() backend.Info { return o.device.info }

// Image returns the one file that keeps the experts in memory.
func (o *Offload) Image() ([]*os.File, error) { return o.device.Image() }

// Close frees all but the shared memory.
func (o *Offload) Close() error {
	for _, program := range o.layers {
		program.Close()
	}
	return o.device.Close()
}
