package main

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Socket deadlines run on real time. Each test shortens only the timeout that
// it waits for, so a slow machine cannot trip another.
const short = 50 * time.Millisecond

func startServer(t *testing.T, l limits, h http.HandlerFunc) (base string, stop func()) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	done := make(chan error, 1)
	go func() { done <- serve(ctx, context.Background(), listener, h, l, log.New(io.Discard, "", 0)) }()
	t.Cleanup(func() { assert.NoError(t, <-done) })
	return "http://" + listener.Addr().String(), stop
}

func TestServerDropsSilentClients(t *testing.T) {
	const halfBody = " HTTP/1.1\r\nHost: test\r\nContent-Length: 2\r\n\r\nx"
	for name, c := range map[string]struct {
		limits  limits
		request string
	}{
		"in the headers":     {limits{header: short}, ""},
		"in a body":          {limits{stall: short}, "POST /read" + halfBody},
		"in an ignored body": {limits{stall: short}, "POST /" + halfBody},
		"between requests":   {limits{idle: short, stall: time.Hour}, getRoot},
	} {
		t.Run(name, func(t *testing.T) {
			base, _ := startServer(t, c.limits, func(_ http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/read" {
					_, err := io.ReadAll(r.Body)
					assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
				}
			})
			_, err := io.ReadAll(send(t, base, c.request))
			require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
		})
	}
}

func TestServerDropsClientThatStopsReading(t *testing.T) {
	failed := make(chan error, 1)
	base, _ := startServer(t, limits{stall: short}, func(w http.ResponseWriter, _ *http.Request) {
		var err error
		for chunk := make([]byte, 1<<16); err == nil; {
			_, err = w.Write(chunk)
		}
		failed <- err
	})
	send(t, base, getRoot)
	require.ErrorIs(t, <-failed, os.ErrDeadlineExceeded)
}

func TestResponseMayOutlastTimeouts(t *testing.T) {
	base, _ := startServer(t, limits{stall: short}, func(_ http.ResponseWriter, r *http.Request) {
		for range 2 { // a transport reads past the end of a body too
			_, err := io.ReadAll(r.Body)
			assert.NoError(t, err)
		}
		select {
		case <-r.Context().Done():
			t.Error("the request was cancelled")
		case <-time.After(3 * short):
		}
	})
	_, err := io.ReadAll(send(t, base, "POST / HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: 1\r\n\r\nx"))
	require.NoError(t, err)
}

func TestShutdownCutsEndlessRequests(t *testing.T) {
	began := make(chan struct{})
	base, stop := startServer(t, limits{drain: short}, func(_ http.ResponseWriter, r *http.Request) {
		close(began)
		<-r.Context().Done()
	})
	conn := send(t, base, getRoot)
	<-began
	stop()
	_, err := io.ReadAll(conn)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
}
