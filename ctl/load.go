package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/llmd/llmd/ctl/client"
	"github.com/llmd/llmd/schema"
)

// For help and completion. The daemon judges the values, and knows other spellings.
var (
	schemes    = []string{"fp8", "int8", "w8a8", "int4", "nf4", "fp4", "fp6", "fp12"}
	cacheTypes = []string{"auto", "fp8", "fp8_e4m3", "fp8_e5m2", "int8"}
)

func (a *app) loadCommand() *cobra.Command {
	var req client.LoadRequest
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "load MODEL",
		Short: "Load a model, downloading it if need be",
		Long: `Load a model, and print its memory plan once it is ready.

MODEL is a folder, a file, or a hub name: org/name or org/name@revision.
For a GGUF file on the hub, add the end of its name: org/name:Q4_K_M.
A hub name may start with hf.co/ or https://huggingface.co/.
The options have vLLM's names. A quantised checkpoint needs none of them.

--name with a name that is in use swaps the model: new requests go to the new one,
and running ones finish on the old. A folder that the daemon cannot see, such as
one in your home under the system's service, is imported into it first.`,
		Example: `  llmctl load HuggingFaceTB/SmolLM2-135M-Instruct --name smol
  llmctl load ./Llama-3.1-8B --max-model-len 32768 --dry-run
  llmctl load ./Llama-3.1-70B-AWQ --dry-run --cards 2x24GiB
  llmctl load ./Llama-3.1-8B -q fp8 --kv-cache-dtype fp8 --keep-alive 30m`,
		Args: oneArg("MODEL"),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if req.Model, req.Hub, err = locate(args[0]); err != nil {
				return err
			}
			return a.withDaemon(cmd, func(ctx context.Context, llmd *client.Client) error {
				info, took, err := a.load(ctx, llmd, &req)
				switch {
				case err != nil:
					return err
				case asJSON:
					return a.printJSON(struct {
						*client.ModelInfo
						Seconds float64 `json:"seconds"`
					}{info, took.Seconds()})
				case req.DryRun:
					return a.print(fmt.Sprintf("%s would fit. Nothing was loaded.\n\n%s", info.Name, formatPlan(info)))
				}
				return a.print(formatReady(info, took))
			})
		},
	}
	cmd.Flags().StringVar(&req.Name, "name", "", "the `NAME` that requests will use (default: the hub name or the folder's)")
	addWordsFlag(cmd.Flags(), &req.Aliases, "served-model-name", "further `NAME`s that requests may use")
	cmd.Flags().BoolVar(&req.DryRun, "dry-run", false, "print the plan from the config and headers, and load nothing")
	cmd.Flags().Var(into(&req.CardBytes, parseCards), "cards", "with --dry-run: plan for this `LIST` of cards, such as 2x48GB,24GB, in place of the machine's")
	cmd.Flags().BoolVar(&req.Pin, "pin", false, "never evict it, or shrink its cache, to make room for another")
	cmd.Flags().Var(optional(&req.KeepAlive, parseKeepAlive), "keep-alive",
		"free its memory when it has been idle for this `TIME`, such as 30m; -1 is never")
	a.addLoadFlags(cmd, &req.Options)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the plan as JSON")
	return cmd
}

// addLoadFlags adds the load options to a verb, and returns them.
func (a *app) addLoadFlags(cmd *cobra.Command, o *client.LoadOptions) *pflag.FlagSet {
	flags := pflag.NewFlagSet("load", pflag.ContinueOnError)
	flags.SortFlags = false
	flags.StringVar(&o.Device, "device", "auto", "run on this `KIND` of device: auto, cpu or cuda")
	flags.Var(list(&o.GPUs, parseIndex), "gpus", "use this `LIST` of cards, numbered as in status; 0,0 puts two ranks on one")
	flags.StringVar(&o.DType, "dtype", "auto", "the weights' `TYPE`: auto, bfloat16, float16 or float32")
	flags.Var(into(&o.MaxModelLen, parseLength), "max-model-len", "a context of `N` tokens, such as 8192 or 32k (default auto: the longest that fits)")
	flags.Var(into(&o.MaxNumSeqs, parseCount), "max-num-seqs", "run at most `N` requests at once")
	flags.Var(into(&o.MaxNumBatchedTokens, parseCount), "max-num-batched-tokens", "put at most `N` tokens in a step")
	flags.BoolVar(&o.EnforceEager, "enforce-eager", false, "use no CUDA graphs")
	flags.Var(into(&o.GPUMemoryUtilization, parseShare), "gpu-memory-utilization", "fill the share `F` of the card's memory (also -gmu)")
	flags.Var(into(&o.KVCacheMemory, parseSize), "kv-cache-memory", "a cache of this `SIZE`, such as 4GiB")
	flags.StringVar(&o.KVCacheDType, "kv-cache-dtype", "auto", "the cache's `TYPE`: "+strings.Join(cacheTypes, ", "))
	flags.StringVarP(&o.Quantization, "quantization", "q", "", "quantise at load by this `SCHEME`: "+strings.Join(schemes, ", "))
	flags.BoolVar(&o.LoadIn8Bit, "load-in-8bit", false, "the same as -q int8")
	flags.BoolVar(&o.LoadIn4Bit, "load-in-4bit", false, "the same as -q int4")
	flags.BoolVar(&o.LoadInSmooth, "load-in-smooth", false, "the same as -q w8a8")
	flags.Var(into(&o.DeepSpeedFPBits, parseCount), "deepspeed-fp-bits", "with -q deepspeedfp: `N` bits, which are 4, 6, 8 or 12")
	flags.BoolVar(&o.AllowQualityLoss, "allow-quality-loss", false, "load even if -q or the cache's type loses more than the bound")
	flags.Var(into(&o.TensorParallelSize, parseCount), "tensor-parallel-size", "split each layer over `N` cards (also -tp)")
	flags.Var(into(&o.PipelineParallelSize, parseCount), "pipeline-parallel-size", "share the layers among `N` cards (also -pp)")
	flags.Var(into(&o.CPUMoE, parseLayers), "n-cpu-moe", "run the experts of `N` layers on the CPU, from RAM; auto takes the fewest that let the model fit")
	flags.BoolVar(&o.DisablePrefixCaching, "no-enable-prefix-caching", false, "never reuse the cache of an earlier prompt")
	for _, name := range cachingFlags {
		flag := flags.VarPF(into(&o.DisablePrefixCaching, parseOff), name, "", "")
		flag.NoOptDefVal, flag.Hidden = "true", true
	}
	flags.Var(into(&o.ChatTemplate, readTemplate), "chat-template", "use the Jinja in this `FILE`, or this text, as the chat template")
	flags.StringVar(&o.TokenizerMode, "tokenizer-mode", "auto", "the `MODE`: auto, or mistral to encode text and chats as mistral-common does")
	flags.StringVar(&o.LoadFormat, "load-format", "auto", "the `FORMAT`: auto, or dummy for random weights from a config alone")
	cmd.Flags().AddFlagSet(flags)
	a.addForeignFlags(cmd)
	completeFlag(cmd, "device", oneOf("auto", "cpu", "cuda"))
	completeFlag(cmd, "dtype", oneOf("auto", "bfloat16", "float16", "float32"))
	completeFlag(cmd, "kv-cache-dtype", oneOf(cacheTypes...))
	completeFlag(cmd, "quantization", oneOf(schemes...))
	completeFlag(cmd, "deepspeed-fp-bits", oneOf("4", "6", "8", "12"))
	completeFlag(cmd, "tokenizer-mode", oneOf("auto", "mistral"))
	completeFlag(cmd, "load-format", oneOf("auto", "dummy"))
	return flags
}

// locate makes a path absolute, since the daemon has another working directory.
// Anything else is a hub name, and only that needs the user's token.
func locate(model string) (string, client.HubAccess, error) {
	if !isPath(model) {
		access, err := client.HubAccessFromEnv()
		return schema.TrimHubHost(model), access, err
	}
	if rest, ok := strings.CutPrefix(model, "~/"); ok {
		model = filepath.Join(os.Getenv("HOME"), rest)
	}
	path, err := filepath.Abs(model)
	return path, client.HubAccess{}, err
}

// isPath reports whether model exists here, or cannot be a hub name.
func isPath(model string) bool {
	if _, err := os.Lstat(model); err == nil {
		return true
	} else if schema.TrimHubHost(model) != model {
		return false
	}
	repo, _, _ := strings.Cut(model, "@")
	return strings.IndexAny(model, "/.~") == 0 || strings.Count(repo, "/") > 1 || strings.HasSuffix(repo, ".json") ||
		strings.HasSuffix(repo, ".gguf") && !strings.Contains(repo, ":")
}

// load loads a model under a progress bar, and times it. If it has to import the
// model, req names the copy afterwards.
func (a *app) load(ctx context.Context, llmd *client.Client, req *client.LoadRequest) (*client.ModelInfo, time.Duration, error) {
	bar := progressBar{console: a.console}
	defer bar.clear()
	start := time.Now()
	attempt := func() (*client.ModelInfo, error) {
		shown := *req
		shown.Progress = bar.show
		return llmd.Load(ctx, shown)
	}
	info, err := attempt()
	if refusal, ok := errors.AsType[*client.Error](err); ok && refusal.Field == "model" && !strings.Contains(req.Model, "/") {
		// The daemon asks for an absolute path, and here a relative one would do.
		err = fmt.Errorf("there is no file or folder %.200q here; for a model on the hub, write org/name", req.Model)
	}
	if !hiddenFromDaemon(req.Model, err) {
		return info, time.Since(start), err
	}
	if req.DryRun {
		return nil, 0, fmt.Errorf("the daemon cannot see %s, and a dry run imports nothing; leave out --dry-run, or move the model to a folder such as /srv", req.Model)
	}
	imported, err := llmd.Import(ctx, client.ImportRequest{Model: req.Model, Progress: bar.show})
	if bar.clear(); err != nil {
		return nil, 0, err
	}
	if imported.CopiedBytes > 0 {
		a.say("The daemon cannot see %s, so it has imported a copy (%s). llmctl list shows it, and llmctl rm deletes it.",
			req.Model, formatBytes(imported.Bytes))
	} else {
		a.say("The daemon cannot see %s, so it uses the copy that it imported before.", req.Model)
	}
	req.Model = imported.Path
	info, err = attempt()
	return info, time.Since(start), err
}

// hiddenFromDaemon reports whether a load failed for want of a path that is there for us.
func hiddenFromDaemon(model string, err error) bool {
	refusal, ok := errors.AsType[*client.Error](err)
	if !ok || refusal.Field != "model" || (refusal.Code != client.ErrNotFound && refusal.Code != client.ErrPermissionDenied) {
		return false
	}
	_, err = os.Stat(model)
	return err == nil
}

func formatReady(info *client.ModelInfo, took time.Duration) string {
	return fmt.Sprintf("%s is ready, after %.1f s.\n\n%s", info.Name, took.Seconds(), formatPlan(info))
}

func formatPlan(info *client.ModelInfo) string {
	plan := info.Plan
	rows := []string{fmt.Sprintf("  model\t%s, %s", info.Architecture, plan.DType)}
	var free uint64
	for rank, device := range plan.Devices {
		if len(plan.Devices) == 1 {
			rows = append(rows, "  device\t"+formatDevice(device))
		} else {
			rows = append(rows, formatRank(plan, rank))
		}
		if !slices.ContainsFunc(plan.Devices[:rank], func(d client.PlanDevice) bool { return d.Host == device.Host && d.Device == device.Device }) {
			free += device.FreeBytes
		}
	}
	if plan.Quantization != "" {
		rows = append(rows, "  format\t"+plan.Quantization)
	}
	if info.Quality != nil {
		rows = append(rows, "  quality\t"+formatQuality(info.Quality))
	}
	if info.Kernels != "" {
		rows = append(rows, "  kernels\t"+info.Kernels)
	}
	rows = append(rows,
		fmt.Sprintf("  context\t%s tokens", formatCount(plan.MaxModelLen)),
		fmt.Sprintf("  batch\tup to %s requests and %s tokens a step", formatCount(plan.MaxNumSeqs), formatCount(plan.MaxNumBatchedTokens)),
		fmt.Sprintf("  weights\t%9s", formatBytes(plan.WeightBytes)),
		fmt.Sprintf("  buffers\t%9s", formatBytes(plan.BufferBytes)),
		fmt.Sprintf("  cache\t%9s  for %s tokens in %s", formatBytes(plan.CacheBytes), formatCount(plan.CacheTokens), cmp.Or(plan.KVCacheDType, plan.DType)),
		fmt.Sprintf("  reserve\t%9s", formatBytes(plan.ReserveBytes)),
		fmt.Sprintf("  total\t%9s  of %s free", formatBytes(plan.TotalBytes), formatBytes(free)))
	if plan.CPUMoELayers > 0 {
		rows = append(rows, fmt.Sprintf("  in RAM\t%9s  for experts", formatBytes(plan.RAMBytes)))
	}
	if len(info.Notes) == 0 {
		return table(rows...)
	}
	return table(rows...) + "\n" + formatNotes(info.Notes)
}

func formatRank(plan client.Plan, rank int) string {
	device := plan.Devices[rank]
	row := fmt.Sprintf("  rank %d\t%s", rank, formatDevice(device))
	if plan.Devices[len(plan.Devices)-1].Host > 0 {
		row += fmt.Sprint(" on host ", device.Host)
	}
	return fmt.Sprintf("%s: %s of weights, %s in all", row, formatBytes(device.WeightBytes), formatBytes(device.PlannedBytes))
}

func formatQuality(q *client.QualityCheck) string {
	verdict := "within"
	if q.Divergence > q.Bound {
		verdict = "PAST"
	}
	return fmt.Sprintf("KL divergence %.2g, %s the bound of %.2g; the same best token %.0f%% of the time",
		q.Divergence, verdict, q.Bound, 100*q.Agreement)
}

func formatDevice(device client.PlanDevice) string {
	if device.Name == "" || strings.EqualFold(device.Name, device.Device) {
		return device.Device
	}
	return fmt.Sprintf("%s (%s)", device.Device, device.Name)
}
