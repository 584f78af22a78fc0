package main

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"time"
)

// limits bound what clients can make the server hold. No timeout bounds a whole request
// or response, as that would cut streams short.
type limits struct {
	header      time.Duration // to send a request's headers
	stall       time.Duration // for one read of a body, or one write
	idle        time.Duration // between requests
	drain       time.Duration // to finish a request at shutdown
	headerBytes int           // headers of tiny fields take twenty times as much memory
	connections int           // 0 means any number
}

var defaultLimits = limits{
	header: 10 * time.Second, stall: time.Minute, idle: 2 * time.Minute, drain: 10 * time.Second,
	headerBytes: 32 << 10, connections: 4096,
}

// serve answers requests on listener until ctx is done, and then lets those
// under way finish, unless hurry is done. Upgraded connections, such as WebSockets, are not
// waited for.
func serve(ctx, hurry context.Context, listener net.Listener, h http.Handler, t limits, logger *log.Logger) error {
	server := &http.Server{
		Handler:           limitBodyStalls(h, t.stall),
		ReadHeaderTimeout: t.header,
		IdleTimeout:       t.idle,
		MaxHeaderBytes:    t.headerBytes,
		ErrorLog:          logger,
	}
	failed := make(chan error, 1)
	refused := func() { logger.Printf("refused a connection, since %d are open; see --max-connections", t.connections) }
	go func() { failed <- server.Serve(&limitListener{Listener: listener, limits: t, refused: refused}) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	drain, cancel := context.WithTimeout(hurry, t.drain)
	defer cancel()
	err := server.Shutdown(drain)
	if err != nil && drain.Err() != nil {
		logger.Print("closing the connections that are still busy")
		return server.Close()
	}
	return err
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
