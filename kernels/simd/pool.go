package simd

// #include "pool.h"
import "C"

import (
	"fmt"
	"unsafe"
)

// ScratchBytes returns the scratch that one thread needs, where the largest
// vocabulary to be sampled has that size.
func ScratchBytes(vocab int) int {
	return (max(C.MIN_SCRATCH, 8*vocab+C.SAMPLER_SPARE) + 63) / 64 * 64
}

// Pool is a set of threads that run programs. They sleep when there is no work.
// One goroutine at a time may use it, and that goroutine is one of the threads.
type Pool struct {
	c           *C.pool
	kernels     *C.kernel
	threads     int
	scratchEach int
}

// NewPool starts the threads, and shares scratch out equally among them.
func NewPool(isa ISA, threads int, scratch []byte) (*Pool, error) {
	if threads < 1 || len(scratch)/threads < ScratchBytes(0) {
		return nil, fmt.Errorf("%d bytes of scratch cannot serve %d threads", len(scratch), threads)
	}
	each := len(scratch) / threads / 64 * 64
	c, err := C.llmd_pool_start(isa.kernels, C.int(threads), address[C.char](scratch), C.int64_t(each))
	if c == nil {
		return nil, fmt.Errorf("starting %d threads: %w; set LLMD_CPU_THREADS to fewer", threads, err)
	}
	return &Pool{c: c, kernels: isa.kernels, threads: threads, scratchEach: each}, nil
}

// Close ends the threads.
func (p *Pool) Close() { C.llmd_pool_stop(p.c) }

func (p *Pool) run(ops []C.op) {
	if len(ops) > 0 {
		C.llmd_pool_run(p.c, unsafe.SliceData(ops), C.int(len(ops)))
	}
}
