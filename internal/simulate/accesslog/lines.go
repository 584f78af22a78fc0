package accesslog

import (
	"bytes"
	"errors"
	"io"
)

// MaxLine is the length in bytes of the longest line that is read.
const MaxLine = 64 << 10

// lines splits text at LF, CRLF or CR in a fixed amount of memory. It keeps
// more than MaxLine bytes ahead, so that a parser can look at what follows.
type lines struct {
	in              io.Reader
	buf             []byte
	start, pos, end int   // of the current line, the next one, and the data
	number          int64 // of the current line
	open            bool  // the input ended within the current line
	afterCR         bool  // the last byte read was a CR
	err             error
}

func newLines(in io.Reader) lines { return lines{in: in, buf: make([]byte, 4*MaxLine)} }

// next returns a line, valid until the next call. With errTooLong it returns
// the line's beginning.
func (l *lines) next() ([]byte, error) {
	if l.end-l.pos < MaxLine+2 && l.err == nil {
		l.fill()
	}
	l.start = l.pos
	line := l.buf[l.pos:l.end]
	if i := bytes.IndexByte(line, '\n'); i >= 0 {
		line = line[:i]
		l.pos += i + 1
	} else if l.err == nil {
		return l.skip()
	} else if len(line) == 0 || !errors.Is(l.err, io.EOF) {
		return nil, l.err
	} else {
		l.pos, l.open = l.end, true
	}
	l.number++
	if n := len(line); n > 0 && line[n-1] == '\r' {
		line = line[:n-1]
	}
	if len(line) > MaxLine {
		return line, errTooLong
	}
	return line, nil
}

// skip passes over a line whose end is beyond the buffer.
func (l *lines) skip() ([]byte, error) {
	head := bytes.Clone(l.buf[l.pos : l.pos+maxExampleText+1])
	l.number++
	for l.pos = l.end; l.err == nil; l.pos = l.end {
		l.fill()
		if i := bytes.IndexByte(l.buf[:l.end], '\n'); i >= 0 {
			l.pos = i + 1
			break
		}
	}
	return head, errTooLong
}

func (l *lines) fill() {
	l.end = copy(l.buf, l.buf[l.pos:l.end])
	l.pos = 0
	for l.end < MaxLine+2 && l.err == nil {
		var n int
		n, l.err = l.in.Read(l.buf[l.end:])
		l.end += l.mendEnds(l.buf[l.end : l.end+n])
	}
}

// mendEnds turns each lone CR of fresh data into LF, and returns its length.
func (l *lines) mendEnds(data []byte) int {
	if len(data) == 0 {
		return 0
	}
	if l.afterCR && data[0] == '\n' {
		data = data[:copy(data, data[1:])]
	}
	l.afterCR = len(data) > 0 && data[len(data)-1] == '\r'
	for rest := data; ; {
		i := bytes.IndexByte(rest, '\r')
		if i < 0 {
			return len(data)
		}
		if i+1 == len(rest) || rest[i+1] != '\n' {
			rest[i] = '\n'
		}
		rest = rest[i+1:]
	}
}

// ahead returns some of the text after the current line.
func (l *lines) ahead() []byte { return l.buf[l.pos:min(l.end, l.start+MaxLine)] }

// extend adds n bytes of ahead, which hold count lines, to the current line.
func (l *lines) extend(n, count int) []byte {
	l.pos += n
	l.number += int64(count)
	return l.buf[l.start:l.pos]
}

// clean removes what editors, concatenation and log rotation leave around a
// line. Tabs stay, since they may part empty cells.
func clean(line []byte) []byte {
	if n := len(line); n > 0 && line[0]-'!' < 0x5e && line[n-1] > ' ' {
		return line
	}
	line = bytes.Trim(line, " \x00\r\n\x1a"+byteOrderMark)
	if len(bytes.TrimSpace(line)) == 0 {
		return nil
	}
	return line
}

// trim removes white space.
func trim(b []byte) []byte {
	if n := len(b); n > 0 && b[0]-'!' < 0x5e && b[n-1]-'!' < 0x5e {
		return b
	}
	return bytes.TrimSpace(b)
}
