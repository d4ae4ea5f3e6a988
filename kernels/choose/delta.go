package choose

// Sizes that the kernels of the delta rule are built for.
const (
	MaxDeltaDim = 128
	// DeltaTokenBytes is the scratch memory of each row of each value head.
	DeltaTokenBytes = 848
)

// NoState stands for a state of zeros where one is read, and for none where one is written.
const NoState = -1

// Piece is the part of a span that lies in one page; delta.cu describes its fields.
type Piece struct {
	Row, Count, Before, After int32
	From, To, Snapshot        int32
}

// MaxPieces bounds the pieces of a step with that many tokens and spans.
func MaxPieces(tokens, spans int) int { return min(tokens, tokens/PageSize+2*spans) }

// AppendPieces cuts up a span that takes one recurrent state to another. None of its pieces has a snapshot yet.
func AppendPieces(pieces []Piece, s Span, from, to int32) []Piece {
	if s.Pos == 0 {
		from = NoState
	}
	for done := 0; done < s.Len; {
		count := min(s.Len-done, PageSize-(s.Pos+done)%PageSize)
		pieces = append(pieces, Piece{int32(s.Row + done), int32(count), int32(done), int32(s.Len - done - count), from, to, NoState})
		done += count
	}
	return pieces
}
