//go:build cuda

package driver

// #include "cublaslt.h"
import "C"

import (
	"fmt"
	"sync"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/quant"
)

// cudaDataType gives cuBLASLt's number for each type.
var cudaDataType = map[quant.DType]C.int{quant.F32: 0, quant.F16: 2, quant.Int8: 3, cuda.Int32: 10, quant.BF16: 14, quant.E4M3: 28}

type cublasLt struct {
	lt     *C.lt_library
	stream unsafe.Pointer
	hopper bool
	// products is keyed by shapes and types alone.
	products map[cuda.Multiply]*C.lt_product
}

// startLibrary opens cuBLASLt in the background: that takes about as long as reading the weights.
func (d *device) startLibrary() {
	hopper := d.card.Arch == 90
	d.library = sync.OnceValues(func() (library *cublasLt, err error) {
		err = d.onThread(func() (err error) {
			library, err = openCublasLt(d.stream, hopper)
			return err
		})
		return library, err
	})
	go d.library() //nolint:errcheck // Library returns the error.
	d.onClose(func() error {
		if library, err := d.library(); err == nil {
			library.close()
		}
		return nil
	})
}

func (d *device) Library() (cuda.Library, error) {
	library, err := d.library()
	if err != nil {
		return nil, err
	}
	return library, nil
}

func openCublasLt(stream cu.Stream, hopper bool) (*cublasLt, error) {
	var files []string // a library newer than the driver cannot run
	for major := min(13, max(12, cu.Version()/1000)); major >= 12; major-- {
		files = append(files, fmt.Sprint("libcublasLt.so.", major))
	}
	return openLibrary("LLMD_CUBLASLT", "cublas", files, func(path *C.char, why **C.char) *cublasLt {
		if lt := C.lt_open(path, why); lt != nil {
			return &cublasLt{lt, unsafe.Pointer(stream.C()), hopper, map[cuda.Multiply]*C.lt_product{}}
		}
		return nil
	})
}

func (c *cublasLt) Name() string {
	version := int(C.lt_version(c.lt))
	return fmt.Sprintf("cuBLASLt %d.%d", version/10000, version/100%100)
}

func (c *cublasLt) ScalesRows() bool { return c.hopper && C.lt_version(c.lt) >= 130000 }

func (c *cublasLt) Multiply(m cuda.Multiply, workspace cuda.Buffer) error {
	shape := m
	shape.Y, shape.X, shape.W = 0, 0, 0
	shape.XScales, shape.WScales = min(m.XScales, 1), 0
	product, status := c.products[shape], C.int(0)
	if product == nil {
		product, status = c.prepare(m, workspace.Bytes)
		if status == 0 {
			c.products[shape] = product
		}
	}
	if status == 0 {
		status = C.lt_multiply(c.lt, product, C.uint64_t(m.Y), C.uint64_t(m.X), C.uint64_t(m.W), C.uint64_t(m.XScales), C.uint64_t(m.WScales),
			C.bool(m.Add), C.uint64_t(workspace.At), C.size_t(workspace.Bytes), c.stream)
	}
	if status != 0 {
		return fmt.Errorf("%s gave status %d for %d rows by %d x %d in %s; set LLMD_CUBLASLT=off to do without it", c.Name(), status, m.Rows, m.N, m.K, m.In)
	}
	return nil
}

func (c *cublasLt) prepare(s cuda.Multiply, workspaceBytes int64) (*C.lt_product, C.int) {
	var product *C.lt_product
	status := C.lt_prepare(c.lt, &product, cudaDataType[s.In], cudaDataType[s.Out], C.int(s.Rows), C.int(s.N), C.int(s.K),
		C.int(s.WStride), C.int(s.YStride), C.uint64_t(s.XScales), C.uint64_t(s.WScales), C.size_t(workspaceBytes))
	if status != 0 {
		C.lt_discard(c.lt, product)
		return nil, status
	}
	return product, 0
}

func (c *cublasLt) close() {
	for _, product := range c.products {
		C.lt_discard(c.lt, product)
	}
	C.lt_close(c.lt)
}
