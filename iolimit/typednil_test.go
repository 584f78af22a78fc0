package iolimit_test

import (
	"bytes"
	"context"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/iolimit"
)

type wrappedContext struct{ context.Context }

func TestTypedNilArgumentFailsReadsAndWrites(t *testing.T) {
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.FixedWindow(1000, time.Hour)}})
	require.NoError(t, err)
	defer l.Close()
	for want, c := range map[string]struct {
		ctx     context.Context
		stream  io.ReadWriter
		backend weir.Backend
	}{
		"the context is a nil *iolimit_test.wrappedContext": {(*wrappedContext)(nil), bytes.NewBufferString("x"), l},
		"the stream is a nil *bytes.Buffer":                 {t.Context(), (*bytes.Buffer)(nil), l},
		"the backend is a nil *fleet.Guard":                 {t.Context(), bytes.NewBufferString("x"), (*fleet.Guard)(nil)},
	} {
		_, err := iolimit.NewReader(c.ctx, c.stream, c.backend, "k").Read(make([]byte, 1))
		assert.ErrorContains(t, err, want+"; pass one to NewReader")
		_, err = iolimit.NewWriter(c.ctx, c.stream, c.backend, "k").Write(make([]byte, 1))
		assert.ErrorContains(t, err, want+"; pass one to NewWriter")
	}
	assert.Zero(t, l.Len(), "keys charged")
}
