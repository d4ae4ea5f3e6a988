package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/llmd/llmd/ctl/client"
	"github.com/llmd/llmd/schema"
)

const (
	watchInterval = time.Second
	// statusTimeout makes a daemon that is stuck fail a health check, and not hang it.
	statusTimeout = 20 * time.Second
	clearScreen   = "\x1b[H\x1b[J"
)

func (a *app) statusCommand() *cobra.Command {
	var asJSON, watch bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the models and the cards",
		Long: `Show the models and the cards.

The exit status is a health check: 0 if all is well, 3 if the daemon reports a
problem, and 1 if it does not answer.`,
		Args:              noArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withDaemon(cmd, func(ctx context.Context, llmd *client.Client) error {
				for {
					status, err := askStatus(ctx, llmd)
					if err == nil {
						err = a.printStatus(status, asJSON, watch)
					}
					if err == nil && !watch && len(status.Problems) > 0 {
						return errTrouble
					}
					if !watch || (err != nil && ctx.Err() == nil) {
						return err
					}
					select {
					case <-time.After(watchInterval):
					case <-ctx.Done():
						return nil // Ctrl-C is how a watch ends
					}
				}
			})
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON; with --watch, a line each time")
	cmd.Flags().BoolVar(&watch, "watch", false, "show it again every second, until Ctrl-C")
	return cmd
}

func askStatus(ctx context.Context, llmd *client.Client) (*client.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	status, err := llmd.Status(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("the daemon gave no status in %v; read llmd's log, or restart it", statusTimeout)
	}
	return status, err
}

func (a *app) printStatus(status *client.Status, asJSON, watch bool) error {
	switch {
	case asJSON:
		return a.printJSON(status)
	case !watch:
		return a.print(formatStatus(status))
	case canRedraw(a.stdout):
		_, err := io.WriteString(a.stdout, clearScreen+printable(formatStatus(status)))
		return err
	}
	return a.print(formatStatus(status) + "\n")
}

// findModel returns the model of that name, or the only one.
func findModel(ctx context.Context, llmd *client.Client, name string) (*client.ModelInfo, error) {
	status, err := llmd.Status(ctx)
	if err != nil {
		return nil, err
	}
	if name, err = chooseModel(status, name); err != nil {
		return nil, err
	}
	return &status.Models[slices.Index(modelNames(status), name)].ModelInfo, nil
}

// chooseModel returns the model that a name or an alias means, or the only one if it is empty.
func chooseModel(status *client.Status, name string) (string, error) {
	for _, model := range status.Models {
		if slices.Contains(model.Aliases, name) {
			return model.Name, nil
		}
	}
	names := modelNames(status)
	switch {
	case len(names) == 0:
		return "", errors.New("no model is loaded; load one with: llmctl load MODEL")
	case slices.Contains(names, name):
		return name, nil
	case schema.TrimHubHost(name) != name:
		return chooseModel(status, schema.TrimHubHost(name))
	case name != "":
		return "", fmt.Errorf("no loaded model is called %.200q; choose one with -m: %s", name, strings.Join(names, ", "))
	case len(names) > 1:
		return "", fmt.Errorf("several models are loaded; choose one with -m: %s", strings.Join(names, ", "))
	}
	return names[0], nil
}
