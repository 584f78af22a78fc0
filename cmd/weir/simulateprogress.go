package main

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/show"
)

// isTerminal reports whether w is a character device other than the null one.
func isTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	if !ok {
		return false
	}
	info, err := f.Stat()
	if err != nil || info.Mode()&fs.ModeCharDevice == 0 {
		return false
	}
	null, err := os.Stat(os.DevNull)
	return err != nil || !os.SameFile(info, null)
}

// progress keeps one line of a terminal up to date with the bytes read.
type progress struct {
	w     io.Writer
	ticks <-chan time.Time // nil: show nothing
	read  atomic.Int64
	total int64 // 0: unknown
	width int   // of the line shown
}

func newProgress(w io.Writer, terminal bool, logs []logFile) *progress {
	p := &progress{w: w}
	if terminal && len(logs) > 0 {
		p.ticks = time.Tick(500 * time.Millisecond)
	}
	for _, l := range logs {
		if !l.info.Mode().IsRegular() {
			p.total = 0
			break
		}
		p.total += l.info.Size()
	}
	return p
}

func (p *progress) show() {
	read := p.read.Load()
	line := fmt.Sprintf("Read %s MB", show.Number(read/1e6))
	if p.total > 0 {
		line += fmt.Sprintf(" (%d%%)", min(100*read/p.total, 100))
	}
	p.width = len(line) // it never shrinks
	printf(p.w, "\r%s", line)
}

func (p *progress) stop() {
	if p.width > 0 {
		printf(p.w, "\r%*s\r", p.width, "")
	}
}
