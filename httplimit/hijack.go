package httplimit

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"syscall"
)

// A hijackedConn keeps its request's place until it is closed. It has the methods that callers
// look for in a server's connection. Those that the one in it lacks fail with http.ErrNotSupported.
type hijackedConn struct {
	net.Conn
	receipt *receipt
	closed  sync.Once
}

func (c *hijackedConn) Close() error {
	defer c.closed.Do(c.receipt.leave)
	return c.Conn.Close()
}

// NetConn returns the server's own connection, as that of crypto/tls does.
func (c *hijackedConn) NetConn() net.Conn { return c.Conn }

// ReadFrom and WriteTo let io.Copy find the connection's own, which use sendfile and splice.
func (c *hijackedConn) ReadFrom(r io.Reader) (int64, error) { return io.Copy(c.Conn, r) }
func (c *hijackedConn) WriteTo(w io.Writer) (int64, error)  { return io.Copy(w, c.Conn) }

func (c *hijackedConn) CloseWrite() error { return closeWrite(c.Conn) }

func (c *hijackedConn) SyscallConn() (syscall.RawConn, error) {
	if conn, ok := c.Conn.(syscall.Conn); ok {
		return conn.SyscallConn()
	}
	return nil, fmt.Errorf("httplimit: SyscallConn of a %T: %w", c.Conn, http.ErrNotSupported)
}

// closeWrite passes on a half-close, as httputil.ReverseProxy needs.
func closeWrite(w io.Writer) error {
	if conn, ok := w.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return fmt.Errorf("httplimit: CloseWrite of a %T: %w", w, http.ErrNotSupported)
}
