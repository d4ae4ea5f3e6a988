package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/llmd/llmd/ctl/client"
)

// value is a flag with a parser of our own. Its usage text states any default.
type value[T any] struct {
	parse func(string) (T, error)
	store func(T)
}

func (v value[T]) String() string { return "" }
func (v value[T]) Type() string   { return "value" }

func (v value[T]) Set(text string) error {
	parsed, err := v.parse(strings.TrimSpace(text))
	if err == nil {
		v.store(parsed)
	}
	return err
}

func into[T any](target *T, parse func(string) (T, error)) value[T] {
	return value[T]{parse, func(v T) { *target = v }}
}

// optional leaves its target nil unless the flag is given.
func optional[T any](target **T, parse func(string) (T, error)) value[T] {
	return value[T]{parse, func(v T) { *target = &v }}
}

// list takes values separated by commas or spaces, and may be repeated.
func list[T any](target *[]T, parse func(string) (T, error)) value[[]T] {
	return value[[]T]{
		parse: func(text string) ([]T, error) { return parseList(text, parse) },
		store: func(values []T) { *target = append(*target, values...) },
	}
}

// parseList also takes a JSON array of numbers, as --json prints one.
func parseList[T any](text string, parse func(string) (T, error)) ([]T, error) {
	var values []T
	for field := range strings.FieldsFuncSeq(text, func(r rune) bool { return strings.ContainsRune(",[] \t\r\n", r) }) {
		v, err := parse(field)
		if err != nil {
			return nil, fmt.Errorf("%.40q: %w", field, err)
		}
		values = append(values, v)
	}
	if len(values) == 0 {
		return nil, errors.New("the list is empty")
	}
	return values, nil
}

// between parses a whole number in decimal: 010 is ten.
func between[N int | int32 | int64](low, high N) func(string) (N, error) {
	return func(text string) (N, error) {
		n, err := strconv.ParseInt(text, 10, 64)
		if err != nil || n < int64(low) || n > int64(high) {
			return 0, fmt.Errorf("it must be a whole number from %d to %d", low, high)
		}
		return N(n), nil
	}
}

var (
	parseIndex   = between(0, math.MaxInt32)
	parseCount   = between(1, math.MaxInt32)
	parseTokenID = between[int32](0, math.MaxInt32)
	parseSeed    = between[int64](math.MinInt64, math.MaxInt64)
)

// parseLength takes vLLM's spellings too: 32k is 32,000, 32K is 32,768, and auto or -1 is unset.
func parseLength(text string) (int, error) {
	if text == "-1" || strings.EqualFold(text, "auto") {
		return 0, nil
	}
	digits, unit := text, 1
	for suffix, size := range map[string]int{"k": 1e3, "K": 1 << 10, "m": 1e6, "M": 1 << 20} {
		if rest, ok := strings.CutSuffix(text, suffix); ok {
			digits, unit = rest, size
		}
	}
	n, err := between(1, math.MaxInt32/unit)(digits)
	if err != nil {
		return 0, fmt.Errorf("it must be a whole number from 1 to %d, such as 8192 or 32K, or auto", math.MaxInt32)
	}
	return n * unit, nil
}

// parseInt and parseFloat leave the range to the daemon, which knows the model.
func parseInt(text string) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil {
		return 0, errors.New("it must be a whole number")
	}
	return n, nil
}

func parseFloat(text string) (float64, error) {
	f, err := strconv.ParseFloat(text, 64)
	if err != nil || math.IsNaN(f) || math.IsInf(f, 0) {
		return 0, errors.New("it must be a number, such as 0.9")
	}
	return f, nil
}

func parseShare(text string) (float64, error) {
	f, err := parseFloat(text)
	if err != nil || f <= 0 || f > 1 {
		return 0, errors.New("it must be above 0 and at most 1, such as 0.9")
	}
	return f, nil
}

// parseOff reads a switch the other way round.
func parseOff(text string) (bool, error) {
	on, err := strconv.ParseBool(text)
	if err != nil {
		return false, errors.New("it must be true or false")
	}
	return !on, nil
}

// maxTemplateBytes is far above any real template.
const maxTemplateBytes = 1 << 20

// readTemplate takes a file's name, or a template's text.
func readTemplate(text string) (string, error) {
	if strings.Contains(text, "{{") || strings.Contains(text, "{%") {
		return text, nil
	}
	file, err := os.Open(text)
	if err != nil {
		return "", err
	}
	defer file.Close()
	source, err := io.ReadAll(io.LimitReader(decodeBOM(file), maxTemplateBytes+1))
	if err == nil && (len(source) == 0 || len(source) > maxTemplateBytes) {
		err = errors.New("the file must hold a template of up to 1 MiB")
	}
	return strings.ReplaceAll(string(source), "\r\n", "\n"), err
}

// parseKeepAlive reads a bare number as seconds, as Ollama does.
func parseKeepAlive(text string) (time.Duration, error) {
	if _, err := parseFloat(text); err == nil {
		text += "s"
	}
	duration, err := time.ParseDuration(strings.ToLower(text))
	if err != nil {
		return 0, errors.New("it must be a time, such as 90s, 30m or 2h, or -1 for never")
	}
	return duration, nil
}

// parseSize reads a bare capital as vLLM does: 4G is 4GiB, and 4g is 4GB.
func parseSize(text string) (uint64, error) {
	if text != strings.TrimRight(text, "KMGT") {
		text += "iB"
	}
	bytes, err := humanize.ParseBytes(text)
	// The library drops commas, which would turn 1,5GiB into 15.
	if err != nil || bytes == 0 || bytes > math.MaxInt64 || strings.Contains(text, ",") {
		return 0, errors.New("it must be a size above 0, such as 512MiB or 1.5GiB")
	}
	return bytes, nil
}

// mostRanks is the daemon's limit on a model's workers.
const mostRanks = 64

// leastCardBytes tells a size that lacks its unit.
const leastCardBytes = 1 << 20

// parseCards reads sizes between commas, each perhaps after a count: 2x48GB,24GB.
func parseCards(text string) (cards []uint64, err error) {
	for item := range strings.SplitSeq(strings.NewReplacer("X", "x", "×", "x").Replace(text), ",") {
		count := 1
		if times, size, repeated := strings.Cut(item, "x"); repeated {
			item = size
			count, err = between(1, mostRanks)(strings.TrimSpace(times))
		}
		bytes, badSize := parseSize(strings.TrimSpace(item))
		if cards = append(cards, slices.Repeat([]uint64{bytes}, count)...); err != nil || badSize != nil || bytes < leastCardBytes || len(cards) > mostRanks {
			return nil, fmt.Errorf("it must list the memory of up to %d cards, such as 80GB or 2x48GB,24GB", mostRanks)
		}
	}
	return cards, nil
}

func parseLayers(text string) (int, error) {
	if strings.EqualFold(text, "auto") {
		return client.AutoCPUMoE, nil
	}
	n, err := between(0, math.MaxInt32)(text)
	if err != nil {
		return 0, errors.New("it must be a number of layers, or auto")
	}
	return n, nil
}
