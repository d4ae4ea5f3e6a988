// Package config reads the daemon's TOML file, and defines the options of a load.
package config

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/schema"
)

const maxFileBytes = 1 << 20

// File is a config that has been checked.
type File struct {
	Defaults Defaults
	// Models have the defaults filled in.
	Models  map[string]Model
	Limits  Limits
	HTTP    HTTP
	Cluster Cluster
}

// Defaults apply to every load that leaves them unset.
type Defaults struct {
	Options
	// KeepAlive is how long a model may idle. Nil or negative is until its room is needed.
	KeepAlive *Duration `json:"keep_alive,omitzero"`
}

// Model is a model that loads on first use, or at the start if it is pinned or preloaded.
type Model struct {
	Defaults
	Source  string   `json:"model"`
	Pin     bool     `json:"pin"`
	Preload bool     `json:"preload"`
	Aliases []string `json:"served_model_name"`
}

// Limits bound what one user may take.
type Limits struct {
	Connections int  `json:"connections_per_user"`
	Requests    int  `json:"requests_per_user"`
	RequestSize Size `json:"request_size"`
	// DrainTimeout bounds the wait for requests at a stop, and for a reader at a swap or an unload.
	DrainTimeout Duration `json:"drain_timeout"`
}

// Default returns what an empty file means.
func Default() File {
	return File{Models: map[string]Model{}, Limits: Limits{
		Connections: 1024, Requests: 2048, RequestSize: Size(schema.MaxMessageBytes), DrainTimeout: Duration(30 * time.Second),
	}}
}

// Read reads and checks a file. An error in it names its line.
func Read(path string) (File, error) {
	text, err := readText(path, "the config")
	if err != nil {
		return File{}, err
	}
	config, err := parse(text)
	if err != nil {
		return File{}, fault.InvalidArgument.Errorf("%s:%w", path, err)
	}
	return config, nil
}

// readText returns a small file in UTF-8, however it was saved.
func readText(path, what string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fault.InvalidArgument.Errorf("cannot read %s: %w", what, err)
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxFileBytes+1))
	if err != nil {
		return nil, fault.InvalidArgument.Errorf("cannot read %s: %w", what, err)
	} else if len(text) > maxFileBytes {
		return nil, fault.LimitExceeded.Errorf("%s %s is past the limit of 1 MiB", what, path)
	}
	return text, nil
}

type table = map[string]any

// document is a file whose syntax is sound. Its errors start with a line's number.
type document struct {
	root  table
	lines lines
}

func (d document) errorf(key []string, format string, args ...any) error {
	return fmt.Errorf("%d: %s", d.lines.of(key), fmt.Sprintf(format, args...))
}

func parse(text []byte) (File, error) {
	d, file := document{}, Default()
	if err := toml.Unmarshal(text, &d.root); err != nil {
		line := 1
		if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ = syntax.Position()
		}
		cause := strings.TrimPrefix(err.Error(), "toml: ")
		if pasted := pastedMark(text, line); pasted != "" {
			cause = fmt.Sprintf("it has %+q, as text from a web page may; type plain spaces and quotes", pasted)
		}
		return file, fmt.Errorf("%d: this is not valid TOML: %s", line, cause)
	}
	d.lines = findLines(text)
	for _, key := range slices.Sorted(maps.Keys(d.root)) {
		if !slices.Contains([]string{"cluster", "defaults", "http", "limits", "models"}, key) {
			return file, d.errorf([]string{key}, "%.50q is unknown; the tables are [cluster], [defaults], [http], [limits] and [models.NAME]", key)
		}
	}
	if err := d.decode(&file.Limits, file.Limits.check, "limits"); err != nil {
		return file, err
	}
	if err := d.decode(&file.HTTP, file.HTTP.check, "http"); err != nil {
		return file, err
	}
	// Its keys make sense only together.
	if err := d.decode(&file.Cluster, func() error { return nil }, "cluster"); err != nil {
		return file, err
	} else if file.Cluster != (Cluster{}) {
		if err := file.Cluster.check(); err != nil {
			return file, d.errorf([]string{"cluster"}, "%v", err)
		}
	}
	if err := d.decode(&file.Defaults, file.Defaults.check, "defaults"); err != nil {
		return file, err
	}
	aliases := map[string]bool{}
	models, err := d.table("models")
	if err == nil && len(models) > MaxModels {
		err = d.errorf([]string{"models"}, "there are %d models, and the limit is %d", len(models), MaxModels)
	}
	for _, name := range slices.Sorted(maps.Keys(models)) {
		if err == nil {
			file.Models[name], err = d.model(name)
		}
		for _, alias := range file.Models[name].Aliases {
			if err == nil && (models[alias] != nil || aliases[alias]) {
				err = d.errorf([]string{"models", name}, "the name %q means two models", alias)
			}
			aliases[alias] = true
		}
	}
	return file, err
}

// pastedMarks are a no-break space and curly quotes, ahead of any comment or text in quotes.
var pastedMarks = regexp.MustCompile(`^[^#"']*?([\x{a0}“”‘’])`)

// pastedMark returns the first of them in a line. The parser would name only its first byte.
func pastedMark(text []byte, line int) string {
	rows := bytes.Split(text, []byte("\n"))
	if match := pastedMarks.FindSubmatch(rows[min(line, len(rows))-1]); match != nil {
		return string(match[1])
	}
	return ""
}

func (d document) model(name string) (m Model, err error) {
	key := []string{"models", name}
	if err := CheckName(name); err != nil {
		return m, d.errorf(key, "%v", err)
	}
	_ = d.decode(&m.Defaults, func() error { return nil }, "defaults") // they have passed once
	if err := d.decode(&m, m.check, key...); err != nil {
		return m, err
	} else if m.Source == "" {
		return m, d.errorf(key, `the model %q has no source; add model = "org/name", or an absolute path`, name)
	}
	var own Model
	_ = d.decode(&own, func() error { return nil }, key...)
	m.CPUMoEByDefault = own.CPUMoE == 0 && m.CPUMoE > 0
	m.Aliases = Besides(name, m.Aliases)
	m.Source, err = CleanSource(m.Source)
	return m, errors.Join(err, m.Normalise())
}

func (d document) table(key ...string) (table, error) {
	t := d.root
	for i, part := range key {
		next, ok := t[part].(table)
		if !ok && t[part] != nil {
			return nil, d.errorf(key[:i+1], "%.50q must be a table, such as [defaults] or [models.NAME]", part)
		}
		t = next
	}
	return t, nil
}

// decode applies a table's keys one at a time, in the file's order, so that an error has a line.
func (d document) decode(into any, check func() error, key ...string) error {
	t, err := d.table(key...)
	if err != nil {
		return err
	}
	at := func(name string) []string { return append(slices.Clip(key), name) }
	names := slices.Sorted(maps.Keys(t))
	slices.SortStableFunc(names, func(a, b string) int { return d.lines.of(at(a)) - d.lines.of(at(b)) })
	// Some options are valid only together. The fault is on the line since which the check has failed.
	var failure error
	seen := map[string]bool{}
	for _, name := range names {
		spelt := strings.ToLower(strings.ReplaceAll(name, "-", "_"))
		if err := assign(into, spelt, t[name]); err != nil {
			return d.errorf(at(name), "%.50q %v", name, err)
		} else if seen[spelt] {
			return d.errorf(at(name), "%s is set twice", spelt)
		}
		seen[spelt] = true
		if err := check(); err == nil {
			failure = nil
		} else if failure == nil {
			failure = d.errorf(at(name), "%v", err)
		}
	}
	return failure
}

var kindNames = map[reflect.Kind]string{
	reflect.Bool: "true or false", reflect.String: "text in quotes", reflect.Float64: "a number",
	reflect.Int: "a whole number", reflect.Int64: "a whole number", reflect.Slice: "a list in square brackets",
}

// assign sets the field that has that tag.
func assign(into any, name string, value any) error {
	member, err := json.Marshal(table{name: value})
	if err != nil {
		return errors.New("must be a finite number")
	}
	decoder := json.NewDecoder(bytes.NewReader(member))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(into)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && kindNames[mismatch.Type.Kind()] != "" {
		return fmt.Errorf("must be %s", kindNames[mismatch.Type.Kind()])
	} else if err != nil && strings.Contains(err.Error(), "unknown field") {
		return fmt.Errorf("is unknown here; the keys are %s", strings.Join(keysOf(reflect.TypeOf(into).Elem()), ", "))
	} else if err != nil {
		return fmt.Errorf("is wrong: %w", err)
	}
	return nil
}

func keysOf(t reflect.Type) (keys []string) {
	for _, field := range reflect.VisibleFields(t) {
		if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); key != "" && key != "-" {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}

func (d *Defaults) check() error {
	if filepath.IsAbs(d.ChatTemplate) { // in the config it may name a file
		source, err := readText(d.ChatTemplate, "the chat template")
		if err != nil {
			return err
		}
		d.ChatTemplate = string(source)
	}
	options := d.Options
	if err := options.Normalise(); err != nil {
		return err
	}
	return options.Plan().Validate()
}

func (m *Model) check() error {
	if _, err := CleanSource(m.Source); err != nil && m.Source != "" {
		return err
	}
	return cmp.Or(CheckAliases(m.Aliases), m.Defaults.check())
}

func (l *Limits) check() error {
	switch {
	case l.Connections < 1 || l.Requests < 1:
		return errors.New("a user needs at least one connection and one request")
	case l.RequestSize < 1<<10 || l.RequestSize > Size(schema.MaxMessageBytes):
		return fmt.Errorf("request_size must be from 1KiB to %dMiB", schema.MaxMessageBytes>>20)
	case l.DrainTimeout < Duration(time.Millisecond):
		return errors.New("drain_timeout must be at least 1ms")
	}
	return nil
}
