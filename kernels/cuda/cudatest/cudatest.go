// Package cudatest gives tests a device: a real card under the cuda build tag,
// and otherwise the emulation. A test is the same on both, and never skips.
package cudatest

import (
	"testing"

	"github.com/llmd/llmd/kernels/cuda"
)

// Device opens a device for the calling goroutine, until the test ends.
func Device(t testing.TB) cuda.Device {
	t.Helper()
	return untilCleanup(t, Open)
}

// Hopper is like [Device], but the emulation runs Hopper's own kernels. A real card is what it is.
func Hopper(t testing.TB) cuda.Device {
	t.Helper()
	return untilCleanup(t, openHopper)
}

func untilCleanup(t testing.TB, open func() (cuda.Device, error)) cuda.Device {
	t.Helper()
	device, err := open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := device.Close(); err != nil {
			t.Error(err)
		}
	})
	return device
}
