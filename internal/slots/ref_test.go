package slots

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// The arrays lie end to end in memory, so that each one's bounds touch another's slots.
func TestIndexOfKnowsOnlyItsOwnArraysSlots(t *testing.T) {
	const stride = 3
	words := make([]Word, 12*stride)
	arrays := []*Array{{words: words[:4*stride]}, {words: words[4*stride : 6*stride]}, {words: words[6*stride:]}, {}}
	for _, owner := range arrays {
		for at := 0; at < len(owner.words); at += stride {
			for _, a := range arrays {
				want := -1
				if a == owner {
					want = at
				}
				require.Equal(t, want, a.IndexOf(owner.Ref(at)))
			}
		}
	}
}
