package step

import (
	"fmt"
	"slices"
)

// Snapshot asks for a copy of a sequence's recurrent state, as it is after a row that ends a page.
type Snapshot struct {
	Row   int
	State int32
}

// CheckStates reports a span or a snapshot that does not suit a pool of that many recurrent states.
func (s *Step) CheckStates(states int) error {
	outside := func(state int32) bool { return state < 0 || int(state) >= states }
	snapshots, row := s.Snapshots, 0
	for _, span := range s.Spans {
		if states > 0 && (outside(span.To) || span.Pos > 0 && outside(span.From)) {
			return fmt.Errorf("span %+v is outside the pool of %d states", span, states)
		}
		for ; len(snapshots) > 0 && snapshots[0].Row < span.Row+span.Len; snapshots = snapshots[1:] {
			next := snapshots[0]
			if outside(next.State) || next.Row < row || (span.Pos+next.Row-span.Row+1)%PageSize != 0 {
				return fmt.Errorf("snapshot %+v is outside the pool, out of order, or within a page", next)
			}
			row = next.Row + 1
		}
	}
	if len(snapshots) > 0 {
		return fmt.Errorf("snapshot %+v is past the last row", snapshots[0])
	}
	return nil
}

// SnapshotAt returns the snapshot that follows a row, or nil.
func (s *Step) SnapshotAt(row int) *Snapshot {
	if i, found := slices.BinarySearchFunc(s.Snapshots, row, func(s Snapshot, row int) int { return s.Row - row }); found {
		return &s.Snapshots[i]
	}
	return nil
}
