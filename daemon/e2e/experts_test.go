package e2e

import (
	"os"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/llmd/llmd/ctl/client"
)

func TestAMixtureOfExpertsResumesBitForBitFromItsImage(t *testing.T) {
	const streams, tokens = 8, 200
	d := newHome(t).start()
	dir := d.writeModel("m", strings.Replace(smallShape, `"qwen2"`, `"mixtral", "num_local_experts": 6`, 1), 1, nil)
	d.load(client.LoadRequest{Model: dir, Options: client.LoadOptions{MaxNumSeqs: 6, MaxNumBatchedTokens: 64}})
	want := d.together(streams, tokens, nil)
	d.ok(os.RemoveAll(dir))

	for before := d.model(); d.model().Restarts == before.Restarts; {
		moment := d.model().Usage.CompletionTokens + tokens
		got := d.together(streams, tokens, func(running func() bool) {
			d.eventually("the streams are under way", func() bool { return d.model().Usage.CompletionTokens >= moment })
			if running() {
				_ = syscall.Kill(before.Workers[0].PID, syscall.SIGKILL) // the last round may have ended as it died
			}
		})
		if !reflect.DeepEqual(got, want) {
			t.Fatalf("the streams are\n%v\nand undisturbed they are\n%v", got, want)
		}
	}
}
