package cuda_test

import (
	"testing"

	"github.com/llmd/llmd/engine/backend/backendtest"
)

func TestExpertsInRAM(t *testing.T) {
	c := config()
	c.OpenRank = openRank
	backendtest.RunOffload(t, c)
}
