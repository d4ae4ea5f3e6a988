// Bench is the program behind `make bench`. It holds llmd against its targets, its peers and the
// machine's limits. docs/building.md has its variables, and its arguments are those of BENCH_FLAGS.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/llmd/llmd/ctl/client"
	"github.com/llmd/llmd/kernels/cores"
)

const (
	// realModel lends its tokenizer and its chat template to random weights.
	realModel = "HuggingFaceTB/SmolLM2-135M-Instruct"
	// seatBytes is room on the card for one check or warm-up.
	seatBytes = 9 << 30
)

// bench is one run: the user's settings, the machine, and the figures so far.
type bench struct {
	bin, python, out             string
	shape, ownConfig             string
	cardPeer, cpuPeer, peerFiles string
	runs                         int

	env     []string
	scratch string
	// card has no UUID if the CPU is measured alone.
	card      client.GPU
	processor string
	seats     *semaphore.Weighted
	// cores is held by a CPU worker, whose threads wait for each other.
	cores sync.Mutex

	// tokenizer is a folder, once findTokenizer has succeeded.
	tokenizer     string
	findTokenizer func() error

	report *report
	failed []string
}

var began = time.Now()

func logf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "%4.0f s  %s\n", time.Since(began).Seconds(), fmt.Sprintf(format, args...))
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	c, err := parseCases(args)
	if err != nil {
		return err
	}
	patterns := os.Getenv("BENCH")
	tables := len(args) == 0 || patterns != ""
	if tables && (c.names != nil || c.flags != nil || c.rows != "") {
		return errors.New("with BENCH, which picks rows of the tables, BENCH_FLAGS takes only --runs")
	} else if patterns == "none" {
		return redraw(os.Getenv("BENCH_OUT"))
	}
	b, err := newBench(ctx, c.runs)
	if err != nil {
		return err
	}
	parent := cmp.Or(os.Getenv("BENCH_SCRATCH"), ".build/bench")
	if parent, err = filepath.Abs(parent); err != nil {
		return err
	} else if err := os.MkdirAll(parent, 0o777); err != nil {
		return err
	} else if b.scratch, err = os.MkdirTemp(parent, "scratch"); err != nil {
		return err
	}
	defer os.RemoveAll(b.scratch)
	if err := os.CopyFS(filepath.Join(b.scratch, "carried"), carried); err != nil {
		return err
	}
	if tables {
		err = b.runTables(ctx, patterns)
	} else {
		err = b.runCases(ctx, c)
	}
	if err == nil && b.failed != nil {
		return fmt.Errorf("these failed: %s", strings.Join(b.failed, " "))
	}
	return err
}

func newBench(ctx context.Context, runs int) (*bench, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	b := &bench{
		bin: cmp.Or(os.Getenv("LLMD_BIN"), filepath.Dir(self)), python: cmp.Or(os.Getenv("PYTHON"), "python3"), runs: runs,
		shape: mainShape, ownConfig: os.Getenv("CONFIG"), tokenizer: os.Getenv("TOKENIZER"), report: &report{Figures: map[string]figure{}},
		cardPeer: os.Getenv("LLAMACPP_BIN"), cpuPeer: os.Getenv("LLAMACPP_CPU_BIN"), peerFiles: os.Getenv("LLAMACPP_GGUF"),
		// Kernels that the driver compiles outlive the run. The user's own settings come later, and win.
		env: slices.Concat([]string{"CUDA_CACHE_MAXSIZE=4000000000"}, os.Environ()),
	}
	if cache, err := os.UserCacheDir(); err == nil {
		b.env = slices.Insert(b.env, 0, "CUDA_CACHE_PATH="+filepath.Join(cache, "llmd", "cuda-cache"))
	}
	if b.ownConfig != "" {
		c, err := readConfig(os.ReadFile, b.ownConfig)
		if err != nil {
			return nil, fmt.Errorf("CONFIG: %w", err)
		}
		b.shape = fmt.Sprintf("config-%08x", crc32.ChecksumIEEE(fmt.Append(nil, c)))
	}
	for _, folder := range []string{b.cardPeer, b.cpuPeer} {
		if _, err := os.Stat(filepath.Join(folder, "llama-bench")); folder != "" && err != nil {
			return nil, fmt.Errorf("LLAMACPP_BIN and LLAMACPP_CPU_BIN name folders of llama.cpp's programs: %w", err)
		}
	}
	b.findTokenizer = sync.OnceValue(func() error { return b.fetchTokenizer(ctx) })
	return b, b.describeMachine(ctx, cmp.Or(os.Getenv("DEVICE"), "auto"))
}

func (b *bench) describeMachine(ctx context.Context, device string) error {
	if !slices.Contains([]string{"auto", "cpu", "cuda"}, device) {
		return fmt.Errorf("DEVICE is %q; use auto, cpu or cuda", device)
	}
	threads, err := cores.Threads()
	if err != nil {
		return err
	}
	b.processor = fmt.Sprintf("%d threads", threads)
	info, _ := os.ReadFile("/proc/cpuinfo") // it only adds a name
	if name := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); name != nil {
		b.processor = fmt.Sprintf("%s, %s", name[1], b.processor)
	}
	d, err := b.startDaemon(ctx, subject{})
	if err != nil {
		return err
	}
	defer d.stop()
	status, err := d.Status(ctx)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(status.GPUs, func(g client.GPU) bool { return g.Problem == "" }); i >= 0 && device != "cpu" {
		b.card = status.GPUs[i]
	} else if device == "cuda" || device == "auto" && len(status.GPUs) > 0 {
		return errors.New("there is no card that llmd can use; llmctl doctor says why, and DEVICE=cpu measures the CPU")
	}
	b.seats = semaphore.NewWeighted(max(1, int64(b.card.FreeBytes/seatBytes)))
	return nil
}

func (b *bench) fetchTokenizer(ctx context.Context) error {
	if b.tokenizer != "" {
		return nil
	}
	d, err := b.startDaemon(ctx, subject{})
	if err != nil {
		return err
	}
	defer d.stop()
	hub, err := client.HubAccessFromEnv()
	if err != nil {
		return err
	}
	pulled, err := d.Pull(ctx, client.PullRequest{Model: realModel, Hub: hub})
	if err != nil {
		return fmt.Errorf("%w; set TOKENIZER to any chat model's folder", err)
	}
	b.tokenizer = pulled.Path
	return nil
}

func (b *bench) runTables(ctx context.Context, patterns string) error {
	onCard := b.card.UUID != ""
	rows, err := pick(slices.DeleteFunc(allRows(b.shape, b.card.Name), func(r row) bool { return !onCard && !r.ours.subject.cpu }), patterns)
	if err != nil {
		return err
	}
	name := regexp.MustCompile(`[^\w.]+`).ReplaceAllString(cmp.Or(b.card.Name, "cpu")+" "+b.shape, "-")
	b.out = cmp.Or(os.Getenv("BENCH_OUT"), filepath.Join(".build", "bench", strings.ToLower(name)+".json"))
	if err := os.MkdirAll(filepath.Dir(b.out), 0o777); err != nil {
		return err
	} else if b.report, err = openReport(b.out, b.card.Name, b.shape); err != nil {
		return err
	} else if err := b.report.save(b.out); err != nil {
		return err
	}
	// The other shapes wait for the first files to go, which halves the room that the run needs.
	for _, others := range []bool{false, true} {
		if part := slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return (r.table == byShape) != others }); len(part) > 0 && err == nil {
			err = errors.Join(b.perform(ctx, b.tasks(part)), os.RemoveAll(b.modelFolder()))
		}
	}
	fmt.Printf("%s\nThe figures are in %s.\n", b.report.text(), b.out)
	return err
}

// redraw prints a report and draws its chart, on any machine.
func redraw(path string) error {
	if path == "" {
		return errors.New("BENCH=none shows the report that BENCH_OUT names")
	}
	r, err := readReport(path)
	if err != nil {
		return err
	} else if err := r.save(path); err != nil {
		return err
	}
	fmt.Print(r.text())
	return nil
}
