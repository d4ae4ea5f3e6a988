package daemon

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/llmd/llmd/ctl/client"
)

// sparseModel has 8 layers whose experts take 1.5 GiB each, and little else.
func sparseModel(t *testing.T) client.LoadRequest {
	path := filepath.Join(t.TempDir(), "sparse.json")
	check(os.WriteFile(path, []byte(`{"model_type": "mixtral", "vocab_size": 1024, "hidden_size": 1024, "intermediate_size": 32768, "num_hidden_layers": 8,
		"num_attention_heads": 8, "num_key_value_heads": 2, "num_local_experts": 8, "max_position_embeddings": 8192, "torch_dtype": "bfloat16"}`), 0o600))
	return client.LoadRequest{Model: path, Name: "sparse", Options: client.LoadOptions{LoadFormat: "dummy"}}
}

func TestExpertsGoToRAMOnlyWhenAskedAndStaySoAfterARestart(t *testing.T) {
	r, request := withCards(t, 10), sparseModel(t)
	_, err := r.Load(t.Context(), request)
	r.refused(err, client.ErrDoesNotFit, "--n-cpu-moe 3")

	request.Options.CPUMoE = client.AutoCPUMoE
	equal(t, "the worker's layers", r.load(request).plan().CPUMoE, 3)
	status := r.model("sparse")
	equal(t, "the status", []any{status.Plan.CPUMoELayers, status.Plan.RAMBytes >> 30, status.Plan.RAMWeightBytesPerToken >> 29}, []any{3, uint64(5), uint64(2)})
	if !strings.Contains(strings.Join(status.Notes, " "), "The experts of 3 of 8 layers run on the CPU") {
		t.Errorf("the notes are %q", status.Notes)
	}

	r.shutdown()
	r.boot()
	equal(t, "after a restart", r.ready().plan().CPUMoE, 3)
}

func TestAutoPrefersASecondCardToRAM(t *testing.T) {
	r, request := withCards(t, 10, 10), sparseModel(t)
	request.DryRun, request.Options.CPUMoE = true, client.AutoCPUMoE
	info := must(r.Load(t.Context(), request))
	equal(t, "the plan", []any{devicesOf(info), info.Plan.CPUMoELayers}, []any{[]string{"cuda:0", "cuda:1"}, 0})
}

func TestADefaultNumberOfLayersHoldsOnlyForExpertsOnACard(t *testing.T) {
	r, sparse, dense := withCards(t, 80), sparseModel(t), client.LoadRequest{Model: tiny().write(t), DryRun: true}
	r.configure("[defaults]\nn_cpu_moe = 2\n[models.a]\nmodel = %q\npreload = true", dense.Model)
	must(r.Reload(t.Context()))
	equal(t, "a declared dense model", r.ready().plan().CPUMoE, 0)
	equal(t, "a dense load", must(r.Load(t.Context(), dense)).Plan.CPUMoELayers, 0)
	sparse.DryRun = true
	equal(t, "experts on a card", must(r.Load(t.Context(), sparse)).Plan.CPUMoELayers, 2)

	dense.Options.CPUMoE = 2
	_, err := r.Load(t.Context(), dense)
	r.refused(err, client.ErrInvalidArgument, "has no experts")
}
