package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"sync"

	"github.com/go-faster/jx"

	"github.com/weir/weir/policy"
)

// This file is what the routes that take and give JSON have in common.

const maxBodyBytes = 64 << 10

// An exchange is one request's body, and the makings of its answer. Exchanges are reused, so nothing may keep their bytes.
type exchange struct {
	ctx     context.Context
	in      bytes.Buffer
	decoder jx.Decoder
	header  http.Header
	out     jx.Encoder

	// What has been read from the body.
	attributes policy.Attributes
	costs      map[string]int64
}

var exchanges = sync.Pool{New: func() any { return &exchange{attributes: policy.Attributes{}, costs: map[string]int64{}} }}

func (x *exchange) free() {
	x.ctx, x.header = nil, nil
	x.in.Reset()
	x.out.Reset()
	clear(x.attributes)
	clear(x.costs)
	exchanges.Put(x)
}

// A badRequest is a mistake of the caller's.
type badRequest struct{ error }

func badRequestf(format string, args ...any) error { return badRequest{fmt.Errorf(format, args...)} }

// crossOrigin keeps out the pages that a browser beside a server on loopback may have open.
var crossOrigin http.CrossOriginProtection

var jsonType = []string{"application/json"}

func (s *server) serveJSON(w http.ResponseWriter, r *http.Request, answer func(*server, *exchange) (int, error)) {
	if !s.credentials.Load().isCaller(r.Header) {
		s.fail(w, http.StatusUnauthorized, errNoToken)
		return
	}
	if err := crossOrigin.Check(r); err != nil {
		s.fail(w, http.StatusForbidden, err)
		return
	}
	x := exchanges.Get().(*exchange)
	defer x.free()
	x.ctx, x.header = r.Context(), w.Header()
	status, err := 0, x.readBody(w, r)
	if err == nil {
		status, err = answer(s, x)
	}
	if err != nil {
		s.fail(w, statusOf(err), err)
		return
	}
	w.Header()["Content-Type"] = jsonType
	w.WriteHeader(status)
	_, _ = w.Write(append(x.out.Bytes(), '\n')) // a caller that has gone needs no answer
}

var errLargeBody = badRequestf("the body is too large; send at most %d KiB", maxBodyBytes>>10)

func (x *exchange) readBody(w http.ResponseWriter, r *http.Request) error {
	if r.ContentLength > maxBodyBytes {
		return errLargeBody
	}
	switch _, err := x.in.ReadFrom(http.MaxBytesReader(w, r.Body, maxBodyBytes)); {
	case err == nil:
		return nil
	case errors.As(err, new(*http.MaxBytesError)):
		return errLargeBody
	default:
		return badRequestf("reading the body: %w", err)
	}
}

func statusOf(err error) int {
	switch {
	case errors.As(err, new(badRequest)), errors.Is(err, policy.ErrAttributes), errors.Is(err, policy.ErrTicket):
		return http.StatusBadRequest
	case errors.Is(err, policy.ErrSettled):
		return http.StatusConflict
	}
	return http.StatusServiceUnavailable
}

// fail answers with an error.
func (s *server) fail(w http.ResponseWriter, status int, err error) {
	switch status {
	case http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", "Bearer")
		s.metrics.badRequests.Inc()
	case http.StatusBadRequest:
		s.metrics.badRequests.Inc()
	case http.StatusServiceUnavailable:
		if !errors.Is(err, context.Canceled) {
			s.report(err)
		}
	}
	w.Header()["Content-Type"] = jsonType
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]string{"error": err.Error()})
}
