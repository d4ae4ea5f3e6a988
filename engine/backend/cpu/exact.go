package cpu

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/llmd/llmd/engine/backend"
	"github.com/llmd/llmd/engine/op"
	"github.com/llmd/llmd/engine/plan"
	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/simd"
	"github.com/llmd/llmd/quant"
)

var _ backend.Lossless = (*device)(nil)

// RunExact lowers the model a second time, into a program that is run in pieces.
func (d *device) RunExact(s *step.Step) error {
	if err := d.begin(s); err != nil {
		return err
	}
	if err := d.checkExact(); err != nil {
		return fmt.Errorf("invalid exact step: %w", err)
	}
	l := lowering{device: d, program: simd.NewProgram(d.pool, d.plan.MaxStepTokens, d.plan.MaxQueries), exact: true}
	defer l.program.Close()
	if err := l.lower(); err != nil {
		return err
	}
	d.inFlight, d.results = s, slices.Clone(l.program.Run(&d.batch))
	return cmp.Or(d.mesh.Err(), d.Collect(s))
}

func (d *device) exactPages() int { return (len(d.batch.Tokens) + step.PageSize - 1) / step.PageSize }

func (d *device) checkExact() error {
	if len(d.batch.Spans) != 1 || d.batch.Spans[0].Pos != 0 {
		return errors.New("it is not one span from position 0")
	}
	pages := len(d.plan.Tables) * d.exactPages()
	for t := range d.plan.Tables {
		if slices.Max(d.table(t, d.batch.Spans[0].Slot)[:d.exactPages()]) >= int32(pages) {
			return errors.New("it is not on the lowest pages")
		}
	}
	if pages*d.plan.ExactStride(d.model) > len(d.cache) {
		return fmt.Errorf("the cache has no room for %d pages of %s", pages, d.plan.DType)
	}
	return nil
}

// streams reports whether a product's weights must come from the checkpoint again.
func (l *lowering) streams(o op.Linear) bool { return l.exact && o.Weight.Exact != nil }

func (l *lowering) exactLinear(o op.Linear) error {
	return l.streamExact(o.Weight, l.layout.Exact, func(rows simd.Matrix, first int) {
		product := l.product(o, []simd.Matrix{rows})
		product.First = first
		l.program.Linear(product)
	})
}

// streamExact reads as many of w's exact rows as there is room for, runs the
// product that is recorded for them, and goes on to the next rows.
func (l *lowering) streamExact(w *op.Matrix, room plan.Region, record func(rows simd.Matrix, first int)) error {
	staging, layout := region[byte](l.device, room), quant.Layout{Code: l.plan.DType}
	rowBytes := int(layout.Bytes(1, w.Cols))
	pieces := plan.PlaceExact(w, l.plan.DType).Pieces(max(rowBytes, min(pieceBytes, len(staging))))
	for len(pieces) > 0 {
		start, n, bytes := pieces[0].Offset, 0, 0
		for ; n < len(pieces) && bytes+pieces[n].Bytes <= len(staging); n++ {
			bytes += pieces[n].Bytes
		}
		if err := inParallel(min(l.plan.Device.Threads, maxReaders), n, func(i int) error {
			return pieces[i].Read(staging[pieces[i].Offset-start:][:pieces[i].Bytes])
		}); err != nil {
			return err
		}
		record(simd.Matrix{Data: staging, Layout: layout, Rows: bytes / rowBytes, Cols: w.Cols}, int(start)/rowBytes)
		l.program.Flush(&l.batch)
		pieces = pieces[n:]
	}
	return nil
}
