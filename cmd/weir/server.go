package main

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"time"
)

// timeouts bound how long a client may hold a connection without using it.
// None bounds a whole request or response, as that would cut streams short.
type timeouts struct {
	header time.Duration // to send a request's headers
	stall  time.Duration // for one read of a body, or one write
	idle   time.Duration // between requests
	grace  time.Duration // to finish a request at shutdown
}

var defaultTimeouts = timeouts{header: 10 * time.Second, stall: time.Minute, idle: 2 * time.Minute, grace: 10 * time.Second}

// serve answers requests on listener until ctx is done, and then lets those
// under way finish. Upgraded connections, such as WebSockets, are not waited for.
func serve(ctx context.Context, listener net.Listener, h http.Handler, t timeouts, logger *log.Logger) error {
	server := &http.Server{
		Handler:           limitBodyStalls(h, t.stall),
		ReadHeaderTimeout: t.header,
		IdleTimeout:       t.idle,
		ErrorLog:          logger,
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(stallListener{listener, t.stall}) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), t.grace)
	defer cancel()
	err := server.Shutdown(grace)
	if errors.Is(err, context.DeadlineExceeded) {
		logger.Printf("closing the connections still busy after %v", t.grace)
		return server.Close()
	}
	return err
}

// A stallListener's TCP connections fail any write that takes longer than stall.
type stallListener struct {
	net.Listener
	stall time.Duration
}

func (l stallListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if tcp, ok := c.(*net.TCPConn); ok {
		c = stallConn{tcp, l.stall}
	}
	return c, err
}

type stallConn struct {
	*net.TCPConn // not net.Conn: the server looks for CloseWrite
	stall        time.Duration
}

func (c stallConn) Write(p []byte) (int, error) {
	// A deadline left in place would later fail an upgraded connection's ReadFrom.
	defer func() { _ = c.SetWriteDeadline(time.Time{}) }()
	_ = c.SetWriteDeadline(time.Now().Add(c.stall)) // fails only if Write will
	return c.TCPConn.Write(p)
}

// limitBodyStalls fails any read of a request's body that takes longer than stall.
func limitBodyStalls(next http.Handler, stall time.Duration) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength != 0 {
			body := &stallBody{ReadCloser: r.Body, conn: http.NewResponseController(w), stall: stall}
			body.extend()                  // the server drains a body that next ignores
			r = r.WithContext(r.Context()) // a copy, since the server inspects the original's Body
			r.Body = body
		}
		next.ServeHTTP(w, r)
	})
}

type stallBody struct {
	io.ReadCloser
	conn  *http.ResponseController
	stall time.Duration
	// At the body's end the server lifts the deadline and starts a read of its
	// own to notice a hang-up. Another deadline would cancel the request.
	ended bool
}

func (b *stallBody) extend() { _ = b.conn.SetReadDeadline(time.Now().Add(b.stall)) }

func (b *stallBody) Read(p []byte) (int, error) {
	if !b.ended {
		b.extend()
	}
	n, err := b.ReadCloser.Read(p)
	b.ended = b.ended || err != nil
	return n, err
}
