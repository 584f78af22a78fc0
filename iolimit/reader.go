package iolimit

import (
	"bytes"
	"context"
	"io"

	"github.com/weir/weir"
)

// A Reader limits how fast bytes are read. It reads first and then waits to pay
// for what came, so a short read costs only its length and an idle source holds
// none of the budget. It is not safe for concurrent use: give each goroutine its
// own, on the same key.
type Reader struct {
	budget budget
	source io.Reader
	// held is what has been read but not paid for, at most one piece, and
	// heldErr the error that came with it.
	held    []byte
	heldErr error
}

// NewReader returns a Reader that charges the bytes of r to key. When ctx ends
// so does any wait for the budget, but not a Read that is blocked in r.
// If an argument is nil, every Read returns an error that says which.
func NewReader(ctx context.Context, r io.Reader, backend weir.Backend, key string) *Reader {
	return &Reader{budget: newBudget(ctx, r != nil, backend, key, "NewReader"), source: r}
}

// Read reads at most one piece, and returns it once it has been charged.
//
// Its error is the source's, the context's, the backend's or a
// [*weir.WaitError]. Bytes that could not be charged are never returned: they
// are kept for the next Read, which may succeed if the backend has recovered.
// So a Reader that is abandoned after an error may have taken one piece more from its
// source than it returned.
func (r *Reader) Read(p []byte) (int, error) {
	if err := r.budget.check(); err != nil {
		return 0, err
	}
	if err := r.budget.ctx.Err(); err != nil || len(p) == 0 {
		return 0, err
	}
	piece, err := r.budget.piece()
	if err != nil {
		return 0, err
	}
	p = p[:min(len(p), piece)]
	if len(r.held) > 0 {
		return r.readHeld(p)
	}
	n, readErr := r.source.Read(p)
	if n <= 0 {
		return 0, readErr
	}
	paid, _, err := r.budget.take(n)
	if paid < n {
		r.held, r.heldErr = bytes.Clone(p[paid:n]), readErr
		return paid, err
	}
	return n, readErr
}

func (r *Reader) readHeld(p []byte) (int, error) {
	paid, _, err := r.budget.take(min(len(p), len(r.held)))
	copy(p, r.held[:paid])
	if r.held = r.held[paid:]; len(r.held) == 0 {
		err, r.held, r.heldErr = r.heldErr, nil, nil
	}
	return paid, err
}
