package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
)

// A process is a child that listens at url.
type process struct {
	cmd *exec.Cmd
	url string
}

// startServer runs the named server on a free port, with nothing kept on disk.
func startServer(ctx context.Context, name, dir string) (*process, error) {
	path, err := findServer(name)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	addr := listener.Addr().(*net.TCPAddr)
	if err := listener.Close(); err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, path, "--bind", "127.0.0.1", "--port", strconv.Itoa(addr.Port), "--save", "", "--dir", dir)
	if _, err := start(cmd, "Ready to accept connections"); err != nil {
		return nil, err
	}
	return &process{cmd, "redis://" + addr.String()}, nil
}

func findServer(name string) (string, error) {
	if name != "" {
		return exec.LookPath(name)
	}
	for _, name := range []string{"redis-server", "valkey-server"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("neither redis-server nor valkey-server is in PATH; install one, or name it with -server")
}

// startGateway runs this program again, as a gateway.
func startGateway(ctx context.Context, serverURL string) (*process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, self, "-gateway", serverURL)
	url, err := start(cmd, listening)
	if err != nil {
		return nil, err
	}
	return &process{cmd, url}, nil
}

// start runs cmd until it prints ready, and returns the rest of that line.
func start(cmd *exec.Cmd, ready string) (string, error) {
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, diesWithParent()
	out, err := cmd.StdoutPipe()
	if err != nil {
		return "", err
	}
	if err := cmd.Start(); err != nil {
		return "", err
	}
	last := ""
	for lines := bufio.NewScanner(out); lines.Scan(); last = lines.Text() {
		if _, rest, found := strings.Cut(lines.Text(), ready); found {
			return rest, nil
		}
	}
	(&process{cmd: cmd}).stop()
	return "", fmt.Errorf("%s ended before it was ready; its last line was %q", cmd.Path, last)
}

// stop kills the process and waits for it to end. It may be called twice.
func (p *process) stop() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait() // it reports the kill
}

func (p *process) String() string { return fmt.Sprintf("%s (pid %d)", p.url, p.cmd.Process.Pid) }
