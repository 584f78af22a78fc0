package httplimit

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
)

// A statusWriter settles a refund as soon as the response's status is known, so
// that a long stream does not hold its charge. Operations that the wrapped writer
// does not support fail with http.ErrNotSupported.
type statusWriter struct {
	http.ResponseWriter
	refund  refund
	settled bool
}

// answered settles the refund with status. Only the first call has any effect.
func (w *statusWriter) answered(status int) {
	if !w.settled {
		w.settled = true
		w.refund.settle(status)
	}
}

func (w *statusWriter) WriteHeader(status int) {
	w.ResponseWriter.WriteHeader(status)
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		w.answered(status)
	}
}

func (w *statusWriter) Write(p []byte) (int, error) {
	w.answered(http.StatusOK)
	return w.ResponseWriter.Write(p)
}

func (w *statusWriter) WriteString(s string) (int, error) {
	w.answered(http.StatusOK)
	return io.WriteString(w.ResponseWriter, s)
}

// ReadFrom uses the wrapped writer's ReadFrom, if it has one, so that sendfile
// still works. An empty source writes nothing, so it does not fix the status.
func (w *statusWriter) ReadFrom(r io.Reader) (n int64, err error) {
	if to, ok := w.ResponseWriter.(io.ReaderFrom); ok {
		n, err = to.ReadFrom(r)
	} else {
		n, err = io.Copy(struct{ io.Writer }{w}, r)
	}
	if n > 0 {
		w.answered(http.StatusOK)
	}
	return n, err
}

func (w *statusWriter) Flush() { _ = w.FlushError() }

func (w *statusWriter) FlushError() error {
	err := http.NewResponseController(w.ResponseWriter).Flush()
	if !errors.Is(err, http.ErrNotSupported) {
		w.answered(http.StatusOK)
	}
	return err
}

func (w *statusWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil {
		w.answered(http.StatusSwitchingProtocols)
	}
	return conn, buffered, err
}

func (w *statusWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
