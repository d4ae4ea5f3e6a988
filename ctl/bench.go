package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/llmd/llmd/ctl/client"
)

var (
	usualRows = []string{"load", "decode", "prefill", "ttft", "concurrency"}
	benchRows = slices.Concat(usualRows, []string{httpRow, agentRow, mixedRow, saturatedRow})
	// usualFloods have three of the sizes for which TensorRT-LLM publishes figures.
	usualFloods = []flood{{2048, 128, 128}, {512, 1000, 1000}, {256, 2048, 128}}
)

const (
	maxBenchStreams = 10_000
	// unloadTimeout bounds the clean-up, which outlives a Ctrl-C.
	unloadTimeout = time.Minute
)

// bench is one run of the verb: its flags, then the model under test.
type bench struct {
	*app
	name     string // of a model that is already loaded
	own      client.LoadRequest
	rows     []string
	runs     int
	warmUps  int
	sampling client.Sampling

	outputTokens, prefillTokens, shortTokens int
	streams, streamTokens                    int
	historyTokens, turnTokens                int
	mixedStreams, arrivals, arrivalTokens    int
	floods                                   []flood

	llmd  *client.Client
	model *client.ModelInfo
	web   *http.Client
	url   string
}

// benchReport is the verb's JSON.
type benchReport struct {
	Model   *client.ModelInfo `json:"model"`
	Runs    int               `json:"runs"`
	Results []result          `json:"results"`
	Notes   []string          `json:"notes"`
}

func (a *app) benchCommand() *cobra.Command {
	b := &bench{
		app: a, runs: 3, warmUps: 1, outputTokens: 128, prefillTokens: 4096, shortTokens: 32, streams: 200, streamTokens: 128,
		historyTokens: 32768, turnTokens: 200, mixedStreams: 32, arrivals: 4, arrivalTokens: 8192,
		// Set in full, so that a model's own defaults do not change the work.
		sampling: client.Sampling{Temperature: new(0.8), TopP: new(0.95), TopK: new(0), MinP: new(0.0), RepetitionPenalty: new(1.0)},
	}
	var asJSON bool
	var loadFlags *pflag.FlagSet
	cmd := &cobra.Command{
		Use:   "bench [MODEL|CONFIG.json]",
		Short: "Measure a model's speed through the socket",
		Long: `Measure a loaded model, or load MODEL for the purpose and unload it afterwards.
A config.json in place of MODEL stands for random weights of that shape.

  load         seconds until the model is ready, with its files in the page cache
  decode       one stream's tokens a second, and the weights read a second
  prefill      a long prompt's tokens, over the time to its first output token
  ttft         the time to the first token of a short prompt
  concurrency  many streams' tokens a second, once all have begun, and end to end

These run only if --rows names them:

  http         concurrency through /v1/completions, as a share of the socket's;
               it sends $LLMD_API_KEY
  agent        the time to the first token of the next turn of a long chat
  mixed        the gaps between streams' tokens while long prompts prefill
  saturated    output tokens over the whole time, for requests offered at once

Except in agent, prompts are random token ids, so none hits the prefix cache.
Sampling is on, at temperature 0.8 and top-p 0.95. Each row runs unmeasured,
then --runs times.`,
		Example: `  llmctl bench -m smol --rows decode,ttft
  llmctl bench ./Llama-3.1-8B/config.json --runs 5 --json`,
		Args: optionalArg("MODEL"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := b.choose(args, loadFlags); err != nil {
				return err
			}
			return a.withDaemon(cmd, func(ctx context.Context, llmd *client.Client) error {
				b.llmd = llmd
				report, err := b.run(ctx)
				switch {
				case err != nil:
					return err
				case asJSON:
					return a.printJSON(report)
				}
				return a.print(formatBench(report))
			})
		},
	}
	flags := cmd.Flags()
	a.addModelFlag(cmd, &b.name)
	flags.Var(list(&b.rows, parseRow), "rows", "measure this `LIST` of rows (default: the first five)")
	completeFlag(cmd, "rows", oneOf(benchRows...))
	size := func(target *int, name string, parse func(string) (int, error), usage string) {
		flags.Var(into(target, parse), name, fmt.Sprintf("%s (default %d)", usage, *target))
	}
	size(&b.runs, "runs", parseCount, "take the median of `N` runs")
	size(&b.warmUps, "warm-up-runs", parseIndex, "run each row `N` times unmeasured first")
	size(&b.outputTokens, "output-tokens", between(2, 1<<30), "decode, concurrency: each stream generates `N` tokens")
	size(&b.prefillTokens, "prefill-tokens", parseCount, "prefill: a prompt of `N` tokens")
	size(&b.shortTokens, "short-prompt-tokens", parseCount, "decode, ttft: a prompt of `N` tokens")
	size(&b.streams, "streams", between(1, maxBenchStreams), "concurrency: `N` streams")
	size(&b.streamTokens, "stream-prompt-tokens", parseCount, "concurrency, mixed: the streams have prompts of `N` tokens")
	size(&b.historyTokens, "history-tokens", between(1, 1<<24), "agent: `N` tokens of the chat are cached")
	size(&b.turnTokens, "turn-tokens", between(1, 1<<24), "agent: a turn adds about `N` tokens")
	size(&b.mixedStreams, "mixed-streams", between(1, maxBenchStreams), "mixed: `N` streams decode")
	size(&b.arrivals, "arrivals", between(1, maxBenchStreams), "mixed: `N` long prompts arrive")
	size(&b.arrivalTokens, "arrival-tokens", parseCount, "mixed: each has `N` tokens")
	flags.Var(list(&b.floods, parseFlood), "floods", "saturated: a `LIST` of REQUESTSxIN/OUT (default 2048x128/128,512x1000/1000,256x2048/128)")
	flags.BoolVar(&asJSON, "json", false, "print JSON, with every run's figure")
	addSamplingFlags(flags, &b.sampling)
	loadFlags = a.addLoadFlags(cmd, &b.own.Options)
	return cmd
}

func parseRow(text string) (string, error) {
	if row := strings.ToLower(text); slices.Contains(benchRows, row) {
		return row, nil
	}
	return "", fmt.Errorf("the rows are %s", strings.Join(benchRows, ", "))
}

// choose settles the model and the rows.
func (b *bench) choose(args []string, loadFlags *pflag.FlagSet) (err error) {
	if b.floods == nil {
		b.floods = usualFloods
	}
	if len(args) == 0 {
		loadFlags.VisitAll(func(flag *pflag.Flag) {
			if flag.Changed {
				err = usagef("--%s is for a MODEL that bench loads itself", flag.Name)
			}
		})
		if slices.Contains(b.rows, "load") {
			return usagef("the load row needs a MODEL that bench loads itself")
		}
		if b.rows == nil {
			b.rows = usualRows[1:]
		}
		return err
	}
	if b.name != "" {
		return usagef("give a MODEL to load or -m for a loaded one, not both")
	}
	if b.rows == nil {
		b.rows = usualRows
	}
	if strings.HasSuffix(args[0], ".json") && !loadFlags.Changed("load-format") {
		b.own.Options.LoadFormat = "dummy"
	}
	b.own.Name = fmt.Sprintf("bench-%d", os.Getpid())
	b.own.Model, b.own.Hub, err = locate(args[0])
	return err
}

func (b *bench) run(ctx context.Context) (report *benchReport, err error) {
	if slices.Contains(b.rows, httpRow) {
		if err := b.findHTTP(ctx); err != nil {
			return nil, err
		}
		defer b.web.CloseIdleConnections()
	}
	if b.own.Model == "" {
		b.model, err = findModel(ctx, b.llmd, b.name)
		if err == nil && b.model.VocabSize == 0 {
			err = fmt.Errorf("%s has not loaded yet; see llmctl status", b.model.Name)
		}
	} else {
		// Set up before the load, which may succeed just as Ctrl-C arrives.
		defer func() {
			if unloadErr := b.unload(ctx); err == nil {
				err = unloadErr
			}
		}()
		b.model, _, err = b.load(ctx, b.llmd, &b.own)
	}
	if err != nil {
		return nil, err
	}

	tests := slices.DeleteFunc(b.tests(), func(t test) bool { return !slices.Contains(b.rows, t.row) })
	for _, t := range tests {
		if limit := b.model.Plan.MaxModelLen; t.tokens > limit {
			return nil, fmt.Errorf("the %s row needs a context of %s tokens, and the model has %s; lower %s, or choose other --rows",
				t.row, formatCount(t.tokens), formatCount(limit), t.sizeFlags)
		}
	}
	report = &benchReport{Model: b.model, Runs: b.runs, Notes: b.notes()}
	for _, t := range tests {
		results, err := b.repeat(ctx, t)
		if err != nil {
			return nil, fmt.Errorf("the %s row: %w", t.row, err)
		}
		report.Results = append(report.Results, results...)
	}
	return report, nil
}

func (b *bench) unload(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), unloadTimeout)
	defer cancel()
	if err := b.llmd.UnloadNow(ctx, b.own.Name); !errors.Is(err, client.ErrNotFound) {
		return err
	}
	return nil
}

// notes warns where a row measures less than its name says.
func (b *bench) notes() []string {
	notes := []string{}
	if !slices.Contains(b.rows, "concurrency") && !slices.Contains(b.rows, httpRow) {
		return notes
	}
	plan := b.model.Plan
	if b.streams > plan.MaxNumSeqs {
		notes = append(notes, fmt.Sprintf("Only %d of the %d streams run at once; raise --max-num-seqs.", plan.MaxNumSeqs, b.streams))
	}
	if need := b.streams * (b.streamTokens + b.outputTokens); need > plan.CacheTokens {
		notes = append(notes, fmt.Sprintf("The streams need %s tokens of cache, and it holds %s; raise --kv-cache-memory.",
			formatCount(need), formatCount(plan.CacheTokens)))
	}
	return notes
}

// repeat runs a test to warm up, and then for the record.
func (b *bench) repeat(ctx context.Context, t test) ([]result, error) {
	bar := progressBar{console: b.console}
	defer bar.clear()
	var results []result
	for run := -b.warmUps; run < b.runs; run++ {
		bar.show(client.Progress{Stage: t.row, Done: int64(b.warmUps + run), Total: int64(b.warmUps + b.runs)})
		if run < 0 && t.row == "load" {
			continue // the model has been loaded once
		}
		measure := t.measure
		if run < 0 && t.warmUp != nil {
			measure = t.warmUp
		}
		samples, err := measure(ctx)
		if err != nil {
			return nil, err
		}
		if run < 0 {
			continue
		}
		for i, s := range samples {
			if i == len(results) {
				results = append(results, result{Name: s.name, Work: t.work, Unit: s.unit})
			}
			results[i].add(s.value)
		}
	}
	return results, nil
}

func formatBench(report *benchReport) string {
	model := report.Model
	var devices []string
	for _, device := range model.Plan.Devices {
		devices = append(devices, formatDevice(device))
	}
	rows := []string{"ROW\tMEDIAN\tMIN\tMAX\tUNIT\tWORK"}
	for _, r := range report.Results {
		rows = append(rows, strings.Join([]string{r.Name, formatFigure(r.Median), formatFigure(r.Min), formatFigure(r.Max), r.Unit, r.Work}, "\t"))
	}
	return fmt.Sprintf("%s\n%s, %s; on %s; %s; runs: %d\n\n%s%s", model.Source, model.Architecture, formatTypes(model.Plan),
		strings.Join(devices, ", "), model.Kernels, report.Runs, table(rows...), formatNotes(report.Notes))
}

func formatFigure(f float64) string {
	switch {
	case f >= 1000:
		return humanize.FormatFloat("#,###.", f)
	case f >= 10:
		return fmt.Sprintf("%.1f", f)
	}
	return fmt.Sprintf("%.2f", f)
}
