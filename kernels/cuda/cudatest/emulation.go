//go:build !cuda

package cudatest

import (
	"github.com/llmd/llmd/kernels/cuda"
	"github.com/llmd/llmd/kernels/cuda/emu"
)

// Emulated says whether shapes must be small.
const Emulated = true

// Open returns a new emulated device.
func Open() (cuda.Device, error) { return &emu.Device{}, nil }

func openHopper() (cuda.Device, error) { return &emu.Device{Hopper: true}, nil }
