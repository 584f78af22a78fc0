package accesslog

import (
	"bufio"
	"bytes"
	"io"
	"slices"
	"strings"
)

// maxLine is the length in bytes of the longest line that is read.
const maxLine = 64 << 10

// A line is one that is not blank.
type line struct {
	text          string
	number        int64
	composePrefix string // what Docker Compose put before text, if anything
	tooLong       bool   // text is only its beginning
	open          bool   // it has no line ending
}

// lines splits text at LF, CRLF or CR in a fixed amount of memory.
type lines struct {
	*bufio.Scanner
	queue    []line // read ahead
	count    int64
	block    string   // the rest of the scanner's token
	depth    int      // how many wrappers to take off, at most
	wrappers []string // the names of those that were met
}

func newLines(in io.Reader) *lines {
	l := &lines{Scanner: bufio.NewScanner(in)}
	l.Buffer(make([]byte, 2*maxLine), 0)
	l.Split(splitBlocks)
	return l
}

// splitBlocks gives many whole lines at a time, which is faster than one, or a piece of one
// that is too long.
func splitBlocks(data []byte, atEOF bool) (advance int, token []byte, err error) {
	if !atEOF {
		data = bytes.TrimSuffix(data, []byte("\r")) // an LF may follow
	}
	if n := 1 + bytes.LastIndexAny(data, "\r\n"); n > 0 {
		return n, data[:n], nil
	}
	if atEOF && len(data) > 0 || len(data) > maxLine {
		return len(data), data, nil
	}
	return 0, nil, nil
}

// cut returns the next line or piece of one. At the end it is empty, and has not ended.
func (l *lines) cut() (text string, ended bool) {
	if l.block == "" && l.Scan() {
		l.block = strings.ReplaceAll(strings.ReplaceAll(l.Text(), "\r\n", "\n"), "\r", "\n")
	}
	text, l.block, ended = strings.Cut(l.block, "\n")
	return text, ended
}

// fill reads ahead until the queue holds n lines, and reports whether it does.
func (l *lines) fill(n int) bool {
	for len(l.queue) < n {
		text, ended := l.cut()
		if text == "" && !ended {
			return false
		}
		l.count++
		if len(text) <= maxLine {
			l.push(line{text: clean(text), number: l.count, open: !ended})
			continue
		}
		l.queue = append(l.queue, line{text: text[:maxExampleText], number: l.count, tooLong: true})
		for !ended && text != "" {
			text, ended = l.cut()
		}
	}
	return true
}

// push adds a line to the queue without its wrappers, unless that leaves it blank.
// It returns how many wrappers came off.
func (l *lines) push(next line) (wrappers int) {
	wrappers = l.unwrap(&next)
	if next.text != "" {
		l.queue = append(l.queue, next)
	}
	return wrappers
}

// pop takes the first line out of the queue.
func (l *lines) pop() line {
	first := l.queue[0]
	l.queue = slices.Delete(l.queue, 0, 1)
	return first
}

// clean removes what editors, concatenation and log rotation leave around a
// line. Tabs stay, since they may part empty cells.
func clean(text string) string {
	text = strings.Trim(text, " \x00\r\n\x1a\ufeff")
	if strings.TrimSpace(text) == "" {
		return ""
	}
	return text
}

// squeeze turns each run of spaces and tabs into one space.
func squeeze(text string) string { return strings.Join(strings.Fields(text), " ") }
