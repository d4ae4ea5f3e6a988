//go:build cuda

package cudatest

import (
	"sync"

	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/driver"
)

// Emulated says whether shapes must be small.
const Emulated = false

// keepContext leaves one device open, since making a context takes longer than most tests.
var keepContext = sync.OnceValue(func() error {
	opened := make(chan error)
	go func() {
		_, err := driver.Open()
		opened <- err
	}()
	return <-opened
})

// Open opens the first card.
func Open() (cuda.Device, error) {
	if err := keepContext(); err != nil {
		return nil, err
	}
	return driver.Open()
}

var openHopper = Open
