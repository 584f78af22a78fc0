package httplimit

import (
	"context"
	"io"
	"net/http"
	"weak"

	"github.com/weir/weir"
)

// holdUntilDone returns resp with a body that releases the ticket once it is done with.
//
// A body that is dropped must stop renewing its place, so nothing else may keep the ticket
// alive. The response is therefore a copy, since the base transport may keep its own, and
// the request's context holds the ticket only weakly.
func (t *Transport) holdUntilDone(r *http.Request, resp *http.Response, ticket *weir.Ticket) *http.Response {
	given := *resp
	body := &heldBody{ReadCloser: resp.Body, original: resp, given: &given, release: func() { t.release(r, ticket) }}
	if w, ok := resp.Body.(io.Writer); ok {
		given.Body = upgradedBody{body, w} // which the end of the context does not close
		return &given
	}
	weakly := weak.Make(ticket)
	stop := context.AfterFunc(r.Context(), func() { t.release(r, weakly.Value()) })
	body.release = func() {
		stop()
		t.release(r, ticket)
	}
	given.Body = body
	return &given
}

// A heldBody releases its request's place when it ends, fails or is closed.
type heldBody struct {
	io.ReadCloser
	original, given *http.Response
	release         func()
}

func (b *heldBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		b.given.Trailer = b.original.Trailer // the base transport may have made it only now
	}
	if err != nil {
		b.release()
	}
	return n, err
}

func (b *heldBody) Close() error {
	defer b.release()
	return b.ReadCloser.Close()
}

// An upgradedBody is the heldBody of a 101 Switching Protocols, which can be written to.
type upgradedBody struct {
	*heldBody
	io.Writer
}

func (b upgradedBody) CloseWrite() error { return closeWrite(b.Writer) }
