package httplimit

import (
	"fmt"
	"io"
	"net/http"
	"sync"
)

// releaseWith arranges for release to be called once, when resp's body is done with. It
// reports false if there is no body to wait for.
func releaseWith(resp *http.Response, release func()) bool {
	if resp.Body == nil || resp.Body == http.NoBody {
		return false
	}
	body := &heldBody{ReadCloser: resp.Body, release: release}
	if w, ok := resp.Body.(io.Writer); ok {
		resp.Body = heldConn{body, w}
	} else {
		resp.Body = body
	}
	return true
}

// A heldBody releases its request's units when it ends, fails or is closed.
type heldBody struct {
	io.ReadCloser
	once    sync.Once
	release func()
}

func (b *heldBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		b.once.Do(b.release)
	}
	return n, err
}

func (b *heldBody) Close() error {
	defer b.once.Do(b.release)
	return b.ReadCloser.Close()
}

// A heldConn is the heldBody of a 101 Switching Protocols, which can be written to.
type heldConn struct {
	*heldBody
	io.Writer
}

// CloseWrite lets httputil.ReverseProxy pass on a half-close, as net/http's own body does.
func (c heldConn) CloseWrite() error {
	if conn, ok := c.Writer.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return fmt.Errorf("httplimit: CloseWrite: %w", http.ErrNotSupported)
}
