package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/dustin/go-humanize"
	"golang.org/x/term"
)

// console is the three standard streams. Models, and the files that come with
// them, choose much of what we print, so it must not reach a terminal as codes.
type console struct {
	stdin          io.Reader
	stdout, stderr io.Writer
}

func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// canRedraw reports whether a stream takes codes that move the cursor.
func canRedraw(stream any) bool {
	return isTerminal(stream) && os.Getenv("TERM") != "dumb"
}

// printable spells out control characters as JSON would, so JSON stays valid.
// Lines and tabs pass, and a carriage return is dropped.
func printable(text string) string {
	var safe strings.Builder
	for _, r := range text {
		switch {
		case r == '\r':
		case unicode.IsControl(r) && r != '\n' && r != '\t':
			fmt.Fprintf(&safe, `\u%04x`, r)
		default:
			safe.WriteRune(r)
		}
	}
	return safe.String()
}

// say writes a line to stderr. If that fails there is nowhere left to report it.
func (c console) say(format string, args ...any) {
	_, _ = fmt.Fprintln(c.stderr, printable(fmt.Sprintf(format, args...)))
}

func (c console) sayNotes(notes ...string) {
	c.say("%s", strings.TrimSuffix(formatNotes(notes), "\n"))
}

// aside writes a model's thinking to stderr.
func (c console) aside(text string) { _, _ = io.WriteString(c.stderr, printable(text)) }

// print writes a report for people to stdout.
func (c console) print(report string) error {
	_, err := io.WriteString(c.stdout, printable(report))
	return err
}

// printText writes a model's text: exactly to a file or a pipe, and safely to a terminal.
func (c console) printText(text string) error {
	if isTerminal(c.stdout) {
		text = printable(text)
	}
	_, err := io.WriteString(c.stdout, text)
	return err
}

// endText puts a terminal's next prompt on a line of its own.
func (c console) endText(text string) error {
	if isTerminal(c.stdout) && text != "" && !strings.HasSuffix(text, "\n") {
		return c.print("\n")
	}
	return nil
}

// printJSON writes a value on one line.
func (c console) printJSON(value any) error {
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	return c.print(line.String())
}

// table aligns rows whose cells are separated by tabs.
func table(rows ...string) string {
	var text strings.Builder
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	// Writes to a strings.Builder do not fail.
	_, _ = io.WriteString(columns, printable(strings.Join(rows, "\n"))+"\n")
	_ = columns.Flush()
	return text.String()
}

func formatNotes(notes []string) string {
	var text strings.Builder
	for _, note := range notes {
		text.WriteString("Note: " + note + "\n")
	}
	return text.String()
}

func formatCount(n int) string { return humanize.Comma(int64(n)) }

// formatBytes gives three digits, enough to see that the parts of a plan add up.
func formatBytes(n uint64) string { return humanize.IBytesN(n, 3) }
