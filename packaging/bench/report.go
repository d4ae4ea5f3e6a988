package main

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// report is the JSON file. Figures are what was measured, in this run or an earlier one; Lines follow from them.
type report struct {
	Card    string            `json:"card"`
	Shape   string            `json:"shape"`
	Figures map[string]figure `json:"figures"`
	Lines   []line            `json:"rows"`
}

// figure is the outcome of a probe. It has either samples or a failure.
type figure struct {
	Unit    string    `json:"unit,omitzero"`
	Median  float64   `json:"median"`
	Min     float64   `json:"min"`
	Max     float64   `json:"max"`
	Samples []float64 `json:"samples"`
	Work    string    `json:"work,omitzero"`
	Cost    cost      `json:"per_token,omitzero"`
	Checks  checks    `json:"checks,omitzero"`
	Notes   []string  `json:"notes,omitempty"`
	Failure string    `json:"failure,omitzero"`
	// Program has its version, and Machine the card with its driver, or the processor.
	Program string    `json:"program,omitzero"`
	Machine string    `json:"machine,omitzero"`
	Time    time.Time `json:"time,omitzero"`
}

// cost is the work of one token. CacheBytes and OperationsPerKey count for each token before it.
type cost struct {
	WeightBytes      float64 `json:"weight_bytes,omitzero"`
	CacheBytes       float64 `json:"cache_bytes,omitzero"`
	Operations       float64 `json:"operations,omitzero"`
	OperationsPerKey float64 `json:"operations_per_key,omitzero"`
}

func figureOf(unit string, samples []float64) figure {
	if len(samples) == 0 {
		return figure{Failure: "the program gave no such figure"}
	}
	sorted, last := slices.Sorted(slices.Values(samples)), len(samples)-1
	return figure{Unit: unit, Median: (sorted[last/2] + sorted[(last+1)/2]) / 2, Min: sorted[0], Max: sorted[last], Samples: samples}
}

// line is a row with its figures.
type line struct {
	Name     string   `json:"name"`
	Table    string   `json:"table"`
	Work     string   `json:"work"`
	Model    string   `json:"model"`
	Ours     figure   `json:"llmd"`
	PeerName string   `json:"peer_name,omitzero"`
	Peer     figure   `json:"peer,omitzero"`
	Limit    float64  `json:"limit,omitzero"`
	Targets  []target `json:"targets"`
}

func (r *report) figure(p probe) figure { return r.Figures[p.key()] }

// lines leaves out the rows that no run has reached.
func (r *report) lines(rows []row) (lines []line) {
	for _, row := range rows {
		ours, tried := r.Figures[row.ours.key()]
		if !tried {
			continue
		}
		l := line{Name: row.ours.key(), Table: row.table, Work: row.work, Model: row.ours.subject.title(), Ours: ours}
		if row.peer != (probe{}) {
			l.PeerName, l.Peer = row.peer.peerName(), r.figure(row.peer)
		}
		if row.limit != nil {
			l.Limit = row.limit(r, row.ours)
		}
		for _, goal := range row.goals {
			t := goal(&l)
			if t.Value > 0 && len(ours.Samples) > 0 {
				t.Met = new(ours.Median == t.Value || ours.Median < t.Value == t.AtMost)
			}
			if t.Text != "" {
				l.Targets = append(l.Targets, t)
			}
		}
		lines = append(lines, l)
	}
	return lines
}

func (p probe) peerName() string {
	switch p.subject.engine {
	case llamaCpp:
		return "llama.cpp " + strings.ToUpper(p.subject.format)
	case pyTorch:
		return p.figure
	}
	return "the card's own kernels"
}

func readReport(path string) (*report, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var r report
	if err := json.Unmarshal(withoutBOM(data), &r); err != nil || r.Figures == nil {
		return nil, fmt.Errorf("%s is not a report of this program (%v); move it away, or set BENCH_OUT to another file", path, err)
	}
	return &r, nil
}

// openReport continues the report at path, or begins one.
func openReport(path, card, shape string) (*report, error) {
	r, err := readReport(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return &report{Card: card, Shape: shape, Figures: map[string]figure{}}, nil
	case err == nil && (r.Card != card || r.Shape != shape):
		return nil, fmt.Errorf("%s has figures of %s on %q, and this is %s on %q; set BENCH_OUT to another file", path, r.Shape, r.Card, shape, card)
	}
	return r, err
}

// add records a figure. A failure does not erase an earlier run's samples, and is noted beside them.
func (r *report) add(key string, f figure) {
	if old := r.Figures[key]; f.Failure != "" && len(old.Samples) > 0 {
		old.Notes = []string{"A later run failed: " + f.Failure}
		f = old
	}
	r.Figures[key] = f
}

// save replaces the file in one step, and draws the chart beside it.
func (r *report) save(path string) error {
	r.Lines = r.lines(allRows(r.Shape, r.Card))
	data, err := json.Marshal(r, json.Deterministic(true), jsontext.WithIndent("  "))
	if err != nil {
		return err
	} else if err := os.WriteFile(path+".new", append(data, '\n'), 0o666); err != nil {
		return err
	} else if err := os.Rename(path+".new", path); err != nil {
		return err
	} else if chart := r.chart(); chart != "" {
		return os.WriteFile(strings.TrimSuffix(path, filepath.Ext(path))+".svg", []byte(chart), 0o666)
	}
	return nil
}
