package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/llmd/llmd/ctl/client"
)

// patience is how long a daemon gets to start, and any program to stop.
const patience = 15 * time.Second

func (b *bench) command(ctx context.Context, env []string, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = slices.Concat(b.env, env)
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, patience
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM} // nothing may hold the card after a SIGKILL
	return cmd
}

// output runs a program. Its error ends with the program's last words.
func (b *bench) output(ctx context.Context, env []string, program string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := b.command(ctx, env, program, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return out, fmt.Errorf("%s: %w: %s", filepath.Base(program), err, lastWords(string(out)+stderr.String()))
	}
	return out, nil
}

func lastWords(log string) string {
	log, _, _ = strings.Cut(log, "\ngoroutine ") // a panic's cause comes before its stacks
	lines := strings.Split(strings.TrimSpace(strings.ToValidUTF8(log, "?")), "\n")
	return strings.Join(lines[max(0, len(lines)-4):], " | ")
}

func (b *bench) script(ctx context.Context, name string, args ...string) ([]byte, error) {
	return b.output(ctx, b.onCard(subject{}), b.python, append([]string{filepath.Join(b.scratch, "carried", name)}, args...)...)
}

// onCard is the environment of a program that uses the card, and only that card.
func (b *bench) onCard(s subject) []string {
	env := []string{"CUDA_VISIBLE_DEVICES=" + b.card.UUID}
	if s.portable {
		env = append(env, "LLMD_CUDA_ARCH=80")
	}
	return env
}

// daemon is an llmd that shares only the hub's cache and the driver's with any other.
type daemon struct {
	*client.Client
	stop func()
}

func (b *bench) startDaemon(ctx context.Context, s subject, flags ...string) (*daemon, error) {
	folder, err := os.MkdirTemp("/tmp", "llmd") // not TMPDIR: a socket's path must be short
	if err != nil {
		return nil, err
	}
	var env []string
	if s.portable {
		env = []string{"LLMD_CUDA_ARCH=80"}
	}
	ctx, cancel := context.WithCancel(ctx)
	socket, log, ended := filepath.Join(folder, "llmd.sock"), &bytes.Buffer{}, make(chan struct{})
	cmd := b.command(ctx, env, filepath.Join(b.bin, "llmd"), append(flags, "--socket", socket, "--state-dir", filepath.Join(folder, "state"), "--config", os.DevNull)...)
	cmd.Stderr = log
	var exit error
	go func() {
		defer close(ended)
		exit = errors.Join(cmd.Run(), os.RemoveAll(folder))
		cancel()
	}()
	stop := func() { cancel(); <-ended }
	for deadline := time.Now().Add(patience); ctx.Err() == nil && time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if c, err := client.Dial(ctx, socket); err == nil {
			return &daemon{c, func() { c.Close(); stop() }}, nil
		}
	}
	stop()
	return nil, fmt.Errorf("the daemon did not start (%v): %s; run make build, or set LLMD_BIN", exit, lastWords(log.String()))
}
