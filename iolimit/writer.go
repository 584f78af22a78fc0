package iolimit

import (
	"context"
	"io"

	"github.com/weir/weir"
)

// A Writer limits how fast bytes are written. It may split one Write into
// several, so it suits streams and not datagrams. It buffers nothing. Writes
// that overlap are as safe as the destination's, but their pieces interleave.
type Writer struct {
	budget budget
	dest   io.Writer
}

// NewWriter returns a Writer that charges the bytes it passes to w to key. When
// ctx ends so does any wait for the budget, but not a Write that is blocked in w.
// If an argument is nil, every Write returns an error that says which.
func NewWriter(ctx context.Context, w io.Writer, backend weir.Backend, key string) *Writer {
	return &Writer{budget: newBudget(ctx, w != nil, backend, key, "NewWriter"), dest: w}
}

// Write writes all of p, piece by piece, waiting for each to be charged. What
// the destination does not accept is given back. The error is the
// destination's, the backend's or a [*weir.WaitError].
func (w *Writer) Write(p []byte) (written int, err error) {
	if err := w.budget.check(); err != nil {
		return 0, err
	}
	for written < len(p) {
		piece, err := w.budget.piece()
		if err != nil {
			return written, err
		}
		paid, taken, err := w.budget.take(min(len(p)-written, piece))
		if err != nil {
			return written, err
		}
		n, err := w.dest.Write(p[written : written+paid])
		n = min(max(n, 0), paid)
		if written += n; n < paid {
			w.budget.settle(taken, paid, n)
			if err == nil {
				err = io.ErrShortWrite
			}
		}
		if err != nil {
			return written, err
		}
	}
	return written, nil
}
