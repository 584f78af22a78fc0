package main

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A limitListener refuses TCP connections beyond a cap. Those that it accepts fail any
// write that takes longer than the stall limit.
type limitListener struct {
	net.Listener
	limits
	refused func()
	open    atomic.Int64
}

const noRoom = "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Length: 0\r\nRetry-After: 1\r\n\r\n"

func (l *limitListener) Accept() (net.Conn, error) {
	for {
		c, err := l.Listener.Accept()
		tcp, ok := c.(*net.TCPConn)
		if !ok {
			return c, err
		}
		if l.connections == 0 || l.open.Load() < int64(l.connections) {
			l.open.Add(1)
			return &limitConn{TCPConn: tcp, listener: l}, nil
		}
		_, _ = io.WriteString(tcp, noRoom) // a new socket has room for it
		_ = tcp.Close()
		l.refused()
	}
}

type limitConn struct {
	*net.TCPConn // not net.Conn: the server looks for CloseWrite
	listener     *limitListener
	closed       sync.Once
}

func (c *limitConn) Write(p []byte) (int, error) {
	// A deadline left in place would later fail an upgraded connection's ReadFrom.
	defer func() { _ = c.SetWriteDeadline(time.Time{}) }()
	_ = c.SetWriteDeadline(time.Now().Add(c.listener.stall)) // fails only if Write will
	return c.TCPConn.Write(p)
}

func (c *limitConn) Close() error {
	c.closed.Do(func() { c.listener.open.Add(-1) })
	return c.TCPConn.Close()
}
