package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
)

func formatNumber(f float64) string {
	switch {
	case f >= 1000:
		return humanize.FormatFloat("#,###.", f)
	case f >= 100:
		return fmt.Sprintf("%.0f", f)
	case f >= 10:
		return fmt.Sprintf("%.1f", f)
	}
	return fmt.Sprintf("%.2f", f)
}

// String gives the median, and how far the furthest run was from it.
func (f figure) String() string {
	switch {
	case f.Failure != "":
		return "failed"
	case len(f.Samples) == 0:
		return "not measured"
	case len(f.Samples) == 1:
		return formatNumber(f.Median) + " (one run)"
	}
	return fmt.Sprintf("%s ±%.1f%%", formatNumber(f.Median), 100*over(max(f.Max-f.Median, f.Median-f.Min), f.Median))
}

func (t target) String() string {
	switch {
	case t.Value == 0:
		return t.Text + ": open"
	case t.Met == nil:
		return fmt.Sprintf("%s, %s: open", t.Text, formatNumber(t.Value))
	case *t.Met:
		return fmt.Sprintf("%s, %s: met", t.Text, formatNumber(t.Value))
	}
	return fmt.Sprintf("%s, %s: MISSED", t.Text, formatNumber(t.Value))
}

func (l line) cells() []string {
	var peer, limit string
	if l.PeerName != "" {
		peer = l.PeerName + ": " + l.Peer.String()
	}
	if ratio := over(l.Ours.Median, l.Peer.Median); ratio > 0 {
		peer += fmt.Sprintf(" (%.2f x)", ratio)
	}
	if l.Limit > 0 {
		limit = fmt.Sprintf("%s (%.0f%%)", formatNumber(l.Limit), 100*l.Ours.Median/l.Limit)
	}
	targets := make([]string, len(l.Targets))
	for i, t := range l.Targets {
		targets[i] = t.String()
	}
	return []string{l.Work, l.Model, l.Ours.String(), l.Ours.Unit, peer, limit, strings.Join(targets, "; ")}
}

// markdown aligns a table, whose first row is its heading.
func markdown(rows [][]string) string {
	widths := make([]int, len(rows[0]))
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	rule := make([]string, len(widths))
	for i, width := range widths {
		rule[i] = strings.Repeat("-", width)
	}
	var out strings.Builder
	for _, row := range slices.Insert(rows, 1, rule) {
		for i, cell := range row {
			fmt.Fprintf(&out, "| %-*s ", widths[i], cell)
		}
		out.WriteString("|\n")
	}
	return out.String()
}

func (r *report) text() string {
	var out strings.Builder
	for _, title := range []string{byFormat, byWork, byShape} {
		rows := [][]string{{"Work", "Model", "llmd", "Unit", "Peer (llmd over it)", "Limit (llmd's share)", "Target"}}
		for _, l := range r.Lines {
			if l.Table == title {
				rows = append(rows, l.cells())
			}
		}
		if len(rows) > 1 {
			fmt.Fprintf(&out, "\n## %s\n\n%s", title, markdown(rows))
		}
	}
	return out.String() + "\n" + r.footnotes()
}

// footnotes say what ran, on what, and what went wrong.
func (r *report) footnotes() string {
	var sources, notes []string
	for _, p := range []probe{cardBandwidth, cardHalves, cardBytes, hostBandwidth} {
		if f := r.figure(p); len(f.Samples) > 0 {
			sources = append(sources, fmt.Sprintf("- %s: %s %s %s\n", f.Machine, strings.ReplaceAll(p.figure, "_", ", "), f, f.Unit))
		}
	}
	for _, key := range slices.Sorted(maps.Keys(r.Figures)) {
		f := r.Figures[key]
		if source := fmt.Sprintf("- %s; %d runs\n", f.Program, len(f.Samples)); f.Program != "" && !slices.Contains(sources, source) {
			sources = append(sources, source)
		}
		for _, note := range append(slices.Clone(f.Notes), f.Failure) {
			if note != "" {
				notes = append(notes, fmt.Sprintf("- %s: %s\n", key, note))
			}
		}
	}
	return strings.Join(append(sources, notes...), "")
}
