package tokenizer

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The modes of a load, as vLLM names them.
const (
	// ModeAuto takes tokenizer.json if there is one.
	ModeAuto = "auto"
	// ModeMistral takes Mistral's own file if there is one.
	ModeMistral = "mistral"
)

const (
	tokenizersName    = "tokenizer.json"
	tekkenName        = "tekken.json"
	sentencePieceName = "tokenizer.model"
)

// ErrNoFiles is what Load returns for a folder that has no tokenizer at all.
var ErrNoFiles = errors.New("has no tokenizer.json, tekken.json or tokenizer.model; download the model's tokenizer too")

// Mistral is what one of Mistral's own files says of conversations, which have no template.
type Mistral struct {
	// File is its name, and Version the generation of the format: 3 for "v3".
	File    string
	Version int
	// Controls has the ids of tokens such as "[INST]", which no text encodes to.
	Controls map[string]int32
	// Efforts are the levels of reasoning that a prompt may state.
	Efforts       []string
	DefaultEffort string
}

// Mistral is nil unless the tokenizer is read as the mistral-common package reads it. Do not change it.
func (t *Tokenizer) Mistral() *Mistral { return t.mistral }

var mistralVersions = []int{1, 2, 3, 7, 11, 13, 15}

func parseVersion(name string) (int, error) {
	version, _ := strconv.Atoi(strings.TrimPrefix(name, "v"))
	if !slices.Contains(mistralVersions, version) {
		return 0, unsupported("version", name)
	}
	return version, nil
}

// sentencePieceNames carry the version, and that of an image encoder.
var sentencePieceNames = regexp.MustCompile(`^tokenizer\.model(?:\.(v\d+)(?:m\d+)?)?$`)

// mistralFile chooses as mistral-common does: tekken.json, or else the last of the others.
func mistralFile(dir string) (found string) {
	entries, _ := os.ReadDir(dir) // none is no file
	for _, entry := range entries {
		if entry.Name() == tekkenName {
			return tekkenName
		} else if sentencePieceNames.MatchString(entry.Name()) {
			found = entry.Name()
		}
	}
	return found
}

func exists(dir, name string) bool {
	_, err := os.Stat(filepath.Join(dir, name))
	return err == nil
}

// withControls finishes a tokenizer in whose texts control tokens are only text.
func (t *Tokenizer) withControls(m *Mistral, added []addedToken, d *decoder) (*Tokenizer, error) {
	t.named = map[string]string{"bos_token": "<s>", "eos_token": "</s>"}
	t.mistral, m.Controls = m, map[string]int32{}
	var inText []addedToken
	for _, token := range added {
		if token.Special {
			m.Controls[token.Content] = token.id
		} else {
			inText = append(inText, token)
		}
	}
	for _, name := range t.named {
		if _, ok := m.Controls[name]; !ok {
			return nil, fmt.Errorf("it lacks the control token %s", name)
		}
	}
	if err := t.addTokens(added, d); err != nil {
		return nil, err
	}
	t.prefix = []int32{m.Controls["<s>"]}
	t.rawTokens, t.normalizedTokens, t.controls = addedTokens{}, newAddedTokens(inText), addedTokens{}
	return t, nil
}

// A Piece of a prompt is a control token, or a text that is encoded by itself.
type Piece struct {
	Text    string
	Control bool
}

// EncodePieces returns the ids of a prompt for one of Mistral's own tokenizers.
func (c Client) EncodePieces(pieces []Piece) (ids []int32, err error) {
	for _, p := range pieces {
		if id, ok := c.mistral.Controls[p.Text]; p.Control && ok {
			ids = append(ids, id)
			continue
		} else if p.Control {
			return nil, fmt.Errorf("the model's %s lacks the control token %s, which this conversation needs", c.mistral.File, p.Text)
		}
		more, err := c.Encode(p.Text, false)
		if err != nil {
			return nil, err
		}
		ids = append(ids, more...)
	}
	return ids, nil
}
