package iolimit_test

import (
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/iolimit"
	"github.com/weir/weir/weirtest"
)

func TestUnlimitedCountsBytesAndZeroMovesNone(t *testing.T) {
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.Calendar(weir.Unlimited, weir.Month, nil)}, Clock: new(weirtest.Clock)})
	require.NoError(t, err)
	data := make([]byte, 1<<20)
	r, w := iolimit.NewReader(t.Context(), bytes.NewReader(data), l, "k"), iolimit.NewWriter(t.Context(), io.Discard, l, "k")
	_, err = w.Write(data)
	require.NoError(t, err)

	require.NoError(t, l.SetRules(weir.Calendar(0, weir.Month, nil)))
	for _, move := range []func([]byte) (int, error){r.Read, w.Write} {
		n, err := move(data)
		require.ErrorIs(t, err, weir.ErrImpossible)
		require.ErrorContains(t, err, "the limit is 0")
		require.Zero(t, n)
	}
	require.EqualValues(t, len(data), l.Usage("k")[0].Debt)
}
