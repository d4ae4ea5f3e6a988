package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
)

// The kinds of piece in a SentencePiece model.
const (
	normalPiece = iota + 1
	unknownPiece
	controlPiece
	userPiece
	unusedPiece
	bytePiece
)

// sentencePiece is what llmd needs of a tokenizer.model.
type sentencePiece struct {
	model *bpe
	// added are the pieces that merging never makes, but for the bytes.
	added       []addedToken
	dummyPrefix bool
}

// A field of a protobuf message has a number or bytes.
type field struct {
	number uint64
	bytes  []byte
}

var errNotSentencePiece = errors.New("it is not a SentencePiece model, or is cut off")

// eachField visits a protobuf message.
func eachField(message []byte, visit func(protowire.Number, field) error) error {
	for len(message) > 0 {
		id, kind, n := protowire.ConsumeTag(message)
		if n < 0 {
			return errNotSentencePiece
		}
		var f field
		switch message = message[n:]; kind {
		case protowire.VarintType:
			f.number, n = protowire.ConsumeVarint(message)
		case protowire.BytesType:
			f.bytes, n = protowire.ConsumeBytes(message)
		case protowire.Fixed32Type:
			var bits uint32
			bits, n = protowire.ConsumeFixed32(message)
			f.number = uint64(bits)
		default:
			n = protowire.ConsumeFieldValue(id, kind, message)
		}
		if n < 0 {
			return errNotSentencePiece
		} else if err := visit(id, f); err != nil {
			return err
		}
		message = message[n:]
	}
	return nil
}

// fields holds the first fields of a message by number, and starts with their defaults.
type fields [36]field

func (f *fields) read(message []byte) error {
	return eachField(message, func(id protowire.Number, value field) error {
		if int(id) < len(f) {
			f[id] = value
		}
		return nil
	})
}

// The numbers of the fields in sentencepiece_model.proto.
const (
	modelPieces, modelTrainer, modelNormalizer               = 1, 2, 3
	pieceText, pieceScore, pieceKind                         = 1, 2, 3
	trainerAlgorithm, trainerSpaceAsSuffix, trainerFallback  = 3, 24, 35
	normalName, normalRules                                  = 1, 2
	normalDummyPrefix, normalSqueezeSpaces, normalMarkSpaces = 3, 4, 5

	bpeAlgorithm = 2
)

func parseSentencePiece(data []byte) (*sentencePiece, error) {
	var (
		s       sentencePiece
		tokens  stringList
		ranked  []rankedToken
		options = modelSpec{FuseUnknown: true}
		trainer fields
		normal  = fields{normalDummyPrefix: {number: 1}, normalSqueezeSpaces: {number: 1}, normalMarkSpaces: {number: 1}}
	)
	addPiece := func(message []byte) error {
		piece, id := fields{pieceKind: {number: normalPiece}}, int32(tokens.len())
		if err := piece.read(message); err != nil || len(piece[pieceText].bytes) == 0 || id >= maxIDs {
			return errNotSentencePiece
		}
		text := string(piece[pieceText].bytes)
		switch kind := piece[pieceKind].number; kind {
		case normalPiece:
			ranked = append(ranked, rankedToken{id, float64(math.Float32frombits(uint32(piece[pieceScore].number)))})
		case unknownPiece, controlPiece, userPiece:
			if s.added = append(s.added, addedToken{Content: text, Special: kind != userPiece, id: id}); kind == unknownPiece {
				options.Unknown = &text
			}
		case bytePiece:
		default:
			return unsupported("kind of piece", "UNUSED")
		}
		tokens.data = append(tokens.data, text...)
		tokens.end()
		return nil
	}
	err := eachField(data, func(id protowire.Number, f field) error {
		switch id {
		case modelPieces:
			return addPiece(f.bytes)
		case modelTrainer:
			return trainer.read(f.bytes)
		case modelNormalizer:
			return normal.read(f.bytes)
		}
		return nil
	})
	switch {
	case err != nil:
		return nil, err
	case options.Unknown == nil || normal[normalName].bytes == nil: // which comes last
		return nil, errNotSentencePiece
	case trainer[trainerAlgorithm].number != bpeAlgorithm:
		return nil, unsupported("model", "Unigram")
	case len(normal[normalRules].bytes) > 0:
		return nil, unsupported("normalizer", string(normal[normalName].bytes))
	case normal[normalSqueezeSpaces].number != 0:
		return nil, unsupported("option", "remove_extra_whitespaces")
	case trainer[trainerSpaceAsSuffix].number != 0 || normal[normalMarkSpaces].number == 0:
		return nil, unsupported("option", "of spaces that start no word")
	}
	s.dummyPrefix, options.ByteFallback = normal[normalDummyPrefix].number != 0, trainer[trainerFallback].number != 0
	s.model, err = newRankedBPE(tokens, ranked, options, false)
	return &s, err
}

func (s *sentencePiece) decoder() *decoder {
	return &decoder{old: []byte(spaceMark), replacement: []byte(" "), byteFallback: true, leadingSpace: s.dummyPrefix}
}

// normalizer marks spaces as the sentencepiece package does: a text that starts with one also gets the prefix.
func (s *sentencePiece) normalizer() normalizer {
	n := normalizer{func(text string) string { return strings.ReplaceAll(text, " ", spaceMark) }}
	if s.dummyPrefix {
		n = append(n, func(text string) string { return spaceMark + text })
	}
	return n
}

// asMistral encodes as the sentencepiece package does. The file's name gives the version.
func (s *sentencePiece) asMistral(name string) (*Tokenizer, error) {
	version, err := parseVersion(cmp.Or(sentencePieceNames.FindStringSubmatch(name)[1], "v1"))
	if err != nil {
		return nil, err
	}
	t := &Tokenizer{model: s.model, normalize: s.normalizer()}
	return t.withControls(&Mistral{File: name, Version: version}, s.added, s.decoder())
}

// asLlama encodes as transformers' LlamaTokenizer does, so a template's text can hold control tokens.
func (s *sentencePiece) asLlama(c *config) (*Tokenizer, error) {
	if c.class != "" && !strings.HasPrefix(c.class, "LlamaTokenizer") {
		return nil, unsupported("tokenizer_class without a tokenizer.json", c.class)
	}
	t := &Tokenizer{model: s.model, named: map[string]string{"bos_token": "<s>", "eos_token": "</s>"}, eos: noToken}
	maps.Copy(t.named, c.named)
	scheme := "first"
	if c.legacy {
		scheme = "always"
	}
	t.preTokenizers, _ = newMetaspace(&stageSpec{Replacement: spaceMark, PrependScheme: scheme, AddPrefixSpace: &s.dummyPrefix, Split: new(false)})
	var listed []addedToken // the config's flags come first
	for _, id := range slices.Sorted(maps.Keys(c.added)) {
		listed = append(listed, c.added[id])
	}
	if err := t.addTokens(numberAdded(append(listed, s.added...), c, &t.model.vocab), s.decoder()); err != nil {
		return nil, err
	}
	if bos := t.model.vocab.id([]byte(t.named["bos_token"])); !c.noBOS && bos == noToken {
		return nil, fmt.Errorf("it lacks the bos_token %.40q", t.named["bos_token"])
	} else if !c.noBOS {
		t.prefix = []int32{bos}
	}
	return t, nil
}
