package config

import (
	"path/filepath"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/hub"
	"github.com/llmd/llmd/schema"
)

const (
	// MaxModels bounds the names in use.
	MaxModels = 256

	// MaxAliases bounds one model's further names.
	MaxAliases = 64

	maxNameBytes   = 256
	maxSourceBytes = 4096
)

// CheckName refuses what cannot be a model's name.
func CheckName(name string) error {
	if name == "" || len(name) > maxNameBytes || !utf8.ValidString(name) || strings.TrimSpace(name) != name ||
		strings.ContainsFunc(name, func(c rune) bool { return !unicode.IsPrint(c) }) {
		return fault.InvalidArgument.In("name", "%.200q cannot be a model's name; give --name up to %d bytes of printable text, with no space at either end", name, maxNameBytes)
	}
	return nil
}

// CheckAliases refuses what cannot be a model's further names.
func CheckAliases(aliases []string) error {
	if len(aliases) > MaxAliases {
		return fault.LimitExceeded.In("aliases", "a model has %d aliases, and the limit is %d", len(aliases), MaxAliases)
	}
	for _, alias := range aliases {
		if err := CheckName(alias); err != nil {
			return err
		}
	}
	return nil
}

// Besides returns each of the aliases once, less the name itself.
func Besides(name string, aliases []string) (others []string) {
	for _, alias := range aliases {
		if alias != name && !slices.Contains(others, alias) {
			others = append(others, alias)
		}
	}
	return others
}

// CleanSource returns an absolute path or a hub name in its one spelling.
func CleanSource(source string) (string, error) {
	switch {
	case len(source) > maxSourceBytes:
		return "", fault.LimitExceeded.In("model", "the model's path has %d bytes, and the limit is %d", len(source), maxSourceBytes)
	case !utf8.ValidString(source):
		return "", fault.InvalidArgument.In("model", "the path %.200q is not UTF-8; rename it, or link to it", source)
	case filepath.IsAbs(source):
		return filepath.Clean(source), nil
	}
	name := schema.TrimHubHost(source)
	if _, err := hub.ParseRef(name); err != nil {
		return "", fault.InvalidArgument.In("model", "%.200q is neither an absolute path nor a hub name; give a model's folder, or org/name[@revision]", source)
	}
	return name, nil
}
