package slots

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLinksAreToldFromEveryOtherWord(t *testing.T) {
	_, link := new(Moves).Add(5, 6)
	for _, flags := range []uint64{0, Frozen, Refused, Frozen | Refused} {
		require.True(t, IsLink(link|flags))
		require.NotZero(t, Payload(link|flags))
		for _, word := range []uint64{0, Touched, PayloadEnd - 1, Cleared(0), Cleared(-1)} {
			require.False(t, IsLink(word|flags), "%x", word|flags)
		}
	}
}

func TestEveryMoveKeepsItsOwnPairAsChunksAreAdded(t *testing.T) {
	const callers, each = 4, 500
	var ms Moves
	require.Zero(t, ms.Bytes())
	var pairs [callers * each]*Pair
	var links [callers * each]uint64
	var wg sync.WaitGroup
	for caller := range callers {
		wg.Go(func() {
			for i := caller; i < len(links); i += callers {
				pairs[i], links[i] = ms.Add(uint64(i), uint64(2*i))
			}
		})
	}
	wg.Wait()
	for i, link := range links {
		p, word := ms.Follow(link | Frozen | Refused)
		require.Same(t, pairs[i], p)
		require.Equal(t, Pair{Word(i), Word(2 * i)}, *p)
		require.EqualValues(t, i, word)
	}
	require.EqualValues(t, len(links), ms.Len())
	require.EqualValues(t, 16*2048, ms.Bytes())
}

// chain returns the pairs of a key that has moved three times, and the link to each.
func chain(ms *Moves) (pairs [3]*Pair, links [3]uint64) {
	for i := range pairs {
		if pairs[i], links[i] = ms.Add(uint64(100+i), uint64(200+i)); i > 0 {
			pairs[i-1][0] = Word(links[i])
		}
	}
	return pairs, links
}

func TestFollowEndsAtTheLastPair(t *testing.T) {
	var ms Moves
	pairs, links := chain(&ms)
	for _, link := range links {
		p, word := ms.Follow(link)
		require.Same(t, pairs[2], p)
		require.EqualValues(t, 102, word)
	}
}

func TestShortenOnlyMovesOnAndLeavesAFrozenWord(t *testing.T) {
	_, links := chain(new(Moves))
	for old, want := range map[uint64]uint64{
		links[0]:           links[1],
		links[0] | Refused: links[1] | Refused,
		links[0] | Frozen:  links[0] | Frozen,
		links[2]:           links[2],
	} {
		p := Pair{Word(old), 7}
		p.Shorten(links[1])
		require.Equal(t, Pair{Word(want), 7}, p)
	}
}

func TestFreezeReachesTheLastPairOfItsKeyAlone(t *testing.T) {
	var ms Moves
	other, _ := ms.Add(5, 6)
	pairs, links := chain(&ms)
	ms.Freeze(Frozen) // a slot that has not moved
	ms.Freeze(links[0] | Frozen | Refused)
	require.Equal(t, Pair{102 | Frozen, 202}, *pairs[2])
	require.Equal(t, Pair{5, 6}, *other)
}

func TestReturnPutsTheLastPairBackThawed(t *testing.T) {
	var ms Moves
	_, links := chain(&ms)
	ms.Freeze(links[0])
	for old, want := range map[Word]Pair{
		Word(links[0]):           {102, 202},
		Word(links[1]) | Refused: {102 | Refused, 202},
		55:                       {55, 7},
	} {
		p := Pair{old, 7}
		ms.Return(&p)
		require.Equal(t, want, p)
	}
}
