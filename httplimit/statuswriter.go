package httplimit

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"

	"github.com/weir/weir/internal/admit"
)

// A statusWriter does what has to wait for the response to begin. It adds the quota's
// headers to an upstream's, and it makes a refund as soon as the status is known, so
// that a long stream does not hold its charge. It also lets a hijacked connection keep
// its request's place. Operations that the wrapped writer does not support fail with
// http.ErrNotSupported.
type statusWriter struct {
	http.ResponseWriter
	receipt            receipt
	announced, decided bool
}

// announce writes the headers that Config.ReverseProxy has held back, once.
func (w *statusWriter) announce() {
	if rc := &w.receipt; !w.announced && rc.handler.ReverseProxy {
		w.announced = true
		rc.handler.announce(rc.request.Context(), w.Header(), rc.claims, rc.each)
	}
}

// answered decides on the refund by status. Only the first call has any effect.
func (w *statusWriter) answered(status int) {
	if w.decided {
		return
	}
	w.decided = true
	w.announce()
	if rc := &w.receipt; rc.handler.Refund != nil && rc.handler.Refund(status) {
		rc.handler.report(rc.request, rc.refund())
	}
}

func (w *statusWriter) WriteHeader(status int) {
	if status < http.StatusOK && status != http.StatusSwitchingProtocols {
		w.ResponseWriter.WriteHeader(status)
		return
	}
	w.announce()
	w.ResponseWriter.WriteHeader(status)
	w.answered(status)
}

func (w *statusWriter) Write(p []byte) (int, error) {
	w.answered(http.StatusOK)
	return w.ResponseWriter.Write(p)
}

func (w *statusWriter) WriteString(s string) (int, error) {
	w.answered(http.StatusOK)
	return io.WriteString(w.ResponseWriter, s)
}

// ReadFrom writes the first byte as Write does, since that fixes the status. For the rest
// io.Copy finds the wrapped writer's ReadFrom, if it has one, so that sendfile still works.
func (w *statusWriter) ReadFrom(r io.Reader) (first int64, err error) {
	if !w.decided {
		if first, err = io.Copy(struct{ io.Writer }{w}, io.LimitReader(r, 1)); first == 0 || err != nil {
			return first, err
		}
	}
	rest, err := io.Copy(w.ResponseWriter, r)
	return first + rest, err
}

func (w *statusWriter) Flush() { _ = w.FlushError() }

func (w *statusWriter) FlushError() error {
	w.announce()
	err := http.NewResponseController(w.ResponseWriter).Flush()
	if !errors.Is(err, http.ErrNotSupported) {
		w.answered(http.StatusOK)
	}
	return err
}

func (w *statusWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	w.answered(http.StatusSwitchingProtocols)
	if rc := &w.receipt; admit.HasPlace(rc.each) {
		rc.holders.Add(1)
		conn = &hijackedConn{Conn: conn, receipt: rc}
	}
	return conn, buffered, nil
}

func (w *statusWriter) Push(target string, options *http.PushOptions) error {
	if pusher, ok := w.ResponseWriter.(http.Pusher); ok {
		return pusher.Push(target, options)
	}
	return http.ErrNotSupported
}

// CloseNotify is deprecated in net/http, but gin panics on a writer without it.
func (w *statusWriter) CloseNotify() <-chan bool {
	gone := make(chan bool, 1)
	context.AfterFunc(w.receipt.request.Context(), func() { gone <- true })
	return gone
}

func (w *statusWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
