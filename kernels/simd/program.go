package simd

/*
#include <stdlib.h>
#include "ops.h"
*/
import "C"

import (
	"fmt"
	"math"
	"unsafe"

	"github.com/llmd/llmd/quant"
)

// Result is read where the kernels wrote it.
var _ [unsafe.Sizeof(C.result{})]byte = [unsafe.Sizeof(Result{})]byte{}

// Program is a list of ops. Its methods record them, and panic on a buffer that
// is too short for the limits given to [NewProgram].
type Program struct {
	pool                *Pool
	maxRows, maxQueries int
	ops                 []C.op // in C's heap from the first run on
	sealed              bool
	calls               []call
	// firstRead holds, by op, the weights from which a product cuts its threads' shares.
	firstRead map[int][]byte
	// The least that any layer has: kv heads, and room for blocks of partial results.
	kvHeads, partialBlocks int
	routings               map[[2]int]*C.routing

	allocations       []unsafe.Pointer
	batch             *C.batch
	tokens, positions []int32
	runs, splits      []C.run
	carries           []C.carry
	snapshots         []int32
	queries           []C.query
	results           []Result
}

// call is Go code that runs once the ops before it have.
type call struct {
	ops int
	do  func(*Batch)
}

// Call records a function, which the goroutine that runs the program calls while the threads wait.
func (p *Program) Call(do func(*Batch)) { p.calls = append(p.calls, call{len(p.ops), do}) }

// NewProgram returns an empty program for batches of up to that many rows and queries.
func NewProgram(pool *Pool, maxRows, maxQueries int) *Program {
	p := &Program{pool: pool, maxRows: maxRows, maxQueries: maxQueries, kvHeads: math.MaxInt32, partialBlocks: math.MaxInt32}
	p.firstRead, p.routings = map[int][]byte{}, map[[2]int]*C.routing{}
	p.tokens, p.positions = allocate[int32](p, maxRows), allocate[int32](p, maxRows)
	p.runs, p.splits = allocate[C.run](p, maxRows+tasksPerThread*pool.threads), allocate[C.run](p, maxRows)
	p.queries, p.results = allocate[C.query](p, maxQueries), allocate[Result](p, maxQueries)
	p.batch = &allocate[C.batch](p, 1)[0]
	*p.batch = C.batch{
		tokens: address[C.int32_t](p.tokens), positions: address[C.int32_t](p.positions),
		runs: address[C.run](p.runs), splits: address[C.run](p.splits),
		queries: address[C.query](p.queries), results: address[C.result](p.results),
	}
	return p
}

// allocate returns zeroed values in C's heap that live as long as the program.
func allocate[T any](p *Program, n int) []T {
	var value T
	bytes := n * int(unsafe.Sizeof(value))
	start := C.malloc(C.size_t(bytes))
	p.allocations = append(p.allocations, start)
	clear(unsafe.Slice((*byte)(start), bytes))
	return unsafe.Slice((*T)(start), n)
}

// Close frees the program, but neither its pool nor its buffers.
func (p *Program) Close() {
	for _, a := range p.allocations {
		C.free(a)
	}
	*p = Program{}
}

// Run runs every op on the batch. The results, one for each query, last until
// the next run. No op may be recorded after the first.
func (p *Program) Run(b *Batch) []Result {
	if !p.sealed {
		p.seal()
	}
	p.load(b)
	done := 0
	for _, c := range p.calls {
		p.pool.run(p.ops[done:c.ops])
		c.do(b)
		done = c.ops
	}
	p.pool.run(p.ops[done:])
	return p.results[:len(b.Queries)]
}

// Flush runs the ops recorded so far, and forgets them, so that more can be recorded.
func (p *Program) Flush(b *Batch) []Result {
	results := p.Run(b)
	p.ops, p.calls, p.sealed = nil, nil, false
	clear(p.firstRead)
	return results
}

// seal moves the ops to C, and tells each which weights follow it.
func (p *Program) seal() {
	ops := allocate[C.op](p, len(p.ops))
	copy(ops, p.ops)
	var next *C.char
	var bytes C.int64_t
	for i := len(ops) - 1; i >= 0; i-- {
		ops[i].ahead, ops[i].ahead_bytes = next, bytes
		if first, ok := p.firstRead[i]; ok {
			next, bytes = address[C.char](first), C.int64_t(len(first))
		}
	}
	p.ops, p.sealed = ops, true
}

func record[Args any](p *Program, kind C.op_kind, sampled bool, args Args) {
	o := C.op{kind: kind, sampled: C.bool(sampled), batch: p.batch}
	*(*Args)(unsafe.Pointer(&o.as)) = args
	p.ops = append(p.ops, o)
}

// Rows is an activation: Width floats for each token, or for each query if Sampled.
type Rows struct {
	Data    []float32
	Width   int
	Sampled bool
}

// rows checks that r has that width, and room for the largest batch.
func (p *Program) rows(r Rows, width int) *C.float {
	if r.Width != width {
		panic(fmt.Sprintf("simd: rows are %d wide, not %d", r.Width, width))
	}
	return atLeast[C.float](r.Data, p.mostRows(r)*width)
}

func (p *Program) mostRows(r Rows) int {
	if r.Sampled {
		return p.maxQueries
	}
	return p.maxRows
}

func atLeast[To, From any](s []From, n int) *To {
	if len(s) < n {
		panic(fmt.Sprintf("simd: a buffer has %d values, and needs %d", len(s), n))
	}
	return address[To](s)
}

var dtypes = map[quant.DType]C.dtype{
	quant.BF16: C.BF16, quant.F16: C.F16, quant.F32: C.F32,
	quant.E4M3: C.E4M3, quant.E5M2: C.E5M2, quant.Int8: C.INT8, quant.E8M0: C.E8M0, "": C.ABSENT,
}

func dtype(t quant.DType) C.dtype {
	code, known := dtypes[t]
	if !known {
		panic(fmt.Sprintf("simd: no kernels for %q", t))
	}
	return code
}

// Norm is an RMS norm. The zero value is none.
type Norm struct {
	Scale []float32
	Eps   float32
}

func (n Norm) c(width int) C.norm {
	return C.norm{scale: optional(n.Scale, width), eps: C.float(n.Eps)}
}

func optional(s []float32, n int) *C.float {
	if s == nil {
		return nil
	}
	return atLeast[C.float](s, n)
}
