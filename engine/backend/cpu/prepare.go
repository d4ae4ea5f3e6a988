package cpu

import (
	"fmt"

	"github.com/llmd/llmd/engine/step"
	"github.com/llmd/llmd/kernels/simd"
)

// prepare applies a step's admissions and table updates, and fills the batch.
// The kernels check no bounds, so every index that they will follow is checked here.
func (d *device) prepare(s *step.Step) error {
	if len(s.Tokens) == 0 || len(s.Tokens) > d.plan.MaxStepTokens || len(s.Queries) > d.plan.MaxQueries {
		return fmt.Errorf("%d tokens and %d queries are outside the plan", len(s.Tokens), len(s.Queries))
	}
	admits, queries := s.Admits, s.Queries
	if !d.samples() {
		admits, queries = nil, nil
	}
	for _, a := range admits {
		if !within(a.Slot, len(d.slots)) {
			return fmt.Errorf("there is no slot %d to admit to", a.Slot)
		}
		if err := d.slots[a.Slot].admit(a); err != nil {
			return err
		}
	}
	for _, u := range s.Tables {
		if !within(u.Table, len(d.plan.Tables)) || !within(u.Slot, len(d.slots)) || u.First < 0 || u.First+len(u.Pages) > d.layout.TableLen {
			return fmt.Errorf("slot %d of table %d has no %d entries from %d on", u.Slot, u.Table, len(u.Pages), u.First)
		}
		copy(d.table(u.Table, u.Slot)[u.First:], u.Pages)
	}

	d.batch = simd.Batch{Tokens: d.batch.Tokens[:0], Spans: d.batch.Spans[:0], Snapshots: d.batch.Snapshots[:0], Queries: d.batch.Queries[:0]}
	for _, span := range s.Spans {
		if err := d.addSpan(span, s.Tokens); err != nil {
			return err
		}
	}
	if err := s.CheckStates(d.plan.States); err != nil {
		return err
	}
	for _, snapshot := range s.Snapshots {
		d.batch.Snapshots = append(d.batch.Snapshots, simd.Snapshot(snapshot))
	}
	for _, q := range queries {
		if !within(q.Row, len(d.batch.Tokens)) || !within(q.Slot, len(d.slots)) || !within(q.Top, step.MaxTop+1) ||
			q.Target != step.Draw && !within(int(q.Target), d.logits.Width) {
			return fmt.Errorf("query %+v is out of range", q)
		}
		d.batch.Queries = append(d.batch.Queries, d.slots[q.Slot].query(q))
	}
	return nil
}

func (d *device) addSpan(span step.Span, tokens []int32) error {
	end := span.Pos + span.Len
	if !within(span.Slot, len(d.slots)) || span.Row != len(d.batch.Tokens) || !within(span.Len-1, len(tokens)-span.Row) ||
		span.Pos < 0 || end > d.plan.MaxModelLen {
		return fmt.Errorf("span %+v is out of range, or leaves a gap", span)
	}
	for t, table := range d.plan.Tables {
		for _, page := range d.table(t, span.Slot)[table.FirstSeen(span.Pos) : (end-1)/step.PageSize+1] {
			if !within(int(page), d.plan.Pages) {
				return fmt.Errorf("span %+v uses page %d, and the pool has %d", span, page, d.plan.Pages)
			}
		}
	}
	slot := &d.slots[span.Slot]
	for _, token := range tokens[span.Row:][:span.Len] {
		if token == step.Pending {
			token = slot.last
		}
		if err := slot.check(token); err != nil && (d.samples() || token < 0) {
			return err
		}
		d.batch.Tokens = append(d.batch.Tokens, token)
	}
	d.batch.Spans = append(d.batch.Spans, simd.Span(span))
	return nil
}

// tables returns one of the plan's page tables for all slots, end to end.
func (d *device) tables(table int) []int32 {
	entries := d.plan.MaxSeqs * d.layout.TableLen
	return region[int32](d, d.layout.Tables)[table*entries:][:entries]
}

func (d *device) table(table, slot int) []int32 {
	return d.tables(table)[slot*d.layout.TableLen:][:d.layout.TableLen]
}

func within(i, n int) bool { return 0 <= i && i < n }
