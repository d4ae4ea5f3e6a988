package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/llmd/llmd/ctl/client"
)

func (a *app) pullCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "pull ORG/NAME[@REVISION]",
		Short: "Download a model from the Hugging Face hub",
		Long: `Download a model into the daemon's hub cache, and print its folder.

A download that was cut off resumes. For a gated or private model, set HF_TOKEN
or log in with "hf auth login".`,
		Example:           "  llmctl pull HuggingFaceTB/SmolLM2-135M-Instruct",
		Args:              oneArg("hub name"),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			access, err := client.HubAccessFromEnv()
			if err != nil {
				return err
			}
			return a.withDaemon(cmd, func(ctx context.Context, llmd *client.Client) error {
				bar := progressBar{console: a.console}
				pulled, err := llmd.Pull(ctx, client.PullRequest{Model: args[0], Hub: access, Progress: bar.show})
				bar.clear()
				switch {
				case err != nil:
					return err
				case asJSON:
					return a.printJSON(pulled)
				case pulled.Note != "":
					a.sayNotes(pulled.Note)
				}
				return a.print(pulled.Path + "\n")
			})
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the folder and the commit as JSON")
	return cmd
}
