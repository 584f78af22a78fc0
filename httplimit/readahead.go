package httplimit

import (
	"bytes"
	"io"
	"net/http"
	"sync"
	"time"
)

const (
	// readAheadDelay spares the requests that are not really held.
	readAheadDelay = 10 * time.Millisecond
	maxReadAhead   = 64 << 10
)

// readAhead buffers the start of r's body until stop is called. An HTTP/1 server notices
// that a client has hung up, and ends the request's context, only once it has read all
// that the client sent.
//
// It is not for a chunked body. Reading the end of one writes to r.Trailer, which the
// handler may be using. And once r.Body is replaced, the server does not see that it gave
// up on a long body, and takes the rest for the next request.
func readAhead(r *http.Request) (stop func()) {
	if r.ProtoMajor != 1 || r.Body == nil || r.ContentLength <= 0 || r.ContentLength > maxReadAhead {
		return func() {}
	}
	b := &aheadBody{ReadCloser: r.Body, filling: true}
	b.changed.L = &b.mu
	timer := time.AfterFunc(readAheadDelay, b.fill)
	return func() {
		if !timer.Stop() {
			b.mu.Lock()
			defer b.mu.Unlock()
			// Not in a copy of r, which a framework's adapter might not pass on.
			b.stopped, r.Body = true, b
		}
	}
}

// An aheadBody is a request's body whose start another goroutine reads into a buffer.
type aheadBody struct {
	io.ReadCloser

	mu      sync.Mutex
	changed sync.Cond
	buffer  bytes.Buffer
	err     error // that fill met, to return after the buffer
	filling bool  // fill has not returned, so nothing else may read the ReadCloser
	stopped bool  // fill is to return after the read that it is in
}

func (b *aheadBody) fill() {
	chunk := make([]byte, 4096)
	b.mu.Lock()
	defer b.mu.Unlock()
	defer b.changed.Broadcast()
	for !b.stopped && b.err == nil && b.buffer.Len() <= maxReadAhead {
		b.mu.Unlock()
		n, err := b.ReadCloser.Read(chunk)
		b.mu.Lock()
		b.buffer.Write(chunk[:n])
		b.err = err
	}
	b.filling = false
}

func (b *aheadBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	for b.buffer.Len() == 0 && b.filling {
		b.changed.Wait()
	}
	if b.buffer.Len() > 0 {
		defer b.mu.Unlock()
		return b.buffer.Read(p)
	}
	b.mu.Unlock()
	if b.err != nil {
		return 0, b.err
	}
	return b.ReadCloser.Read(p)
}
