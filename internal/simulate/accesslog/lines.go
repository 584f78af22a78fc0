package accesslog

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode/utf16"
)

// maxLine is the length in bytes of the longest line that is read.
const maxLine = 64 << 10

// A line is one that is not blank.
type line struct {
	text    string
	number  int64
	tooLong bool // text is only its beginning
	open    bool // it has no line ending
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

// splitBlocks gives many whole lines at a time, which is faster than one, or a piece of one that is too long.
func splitBlocks(data []byte, atEOF bool) (advance int, token []byte, err error) {
	if !atEOF {
		data = bytes.TrimSuffix(data, []byte("\r")) // an LF may follow
	}
	if n := 1 + bytes.LastIndexAny(data, "\r\n"); n > 0 {
		return n, data[:n], nil
	} else if atEOF && len(data) > 0 || len(data) > maxLine {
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
		if l.count++; len(text) > maxLine {
			l.queue = append(l.queue, line{text: text[:maxExampleText], number: l.count, tooLong: true})
			for !ended && text != "" {
				text, ended = l.cut()
			}
		} else if text, _ = l.unwrap(clean(text), l.depth); text != "" {
			l.queue = append(l.queue, line{text: text, number: l.count, open: !ended})
		}
	}
	return true
}

// clean removes what editors, concatenation and log rotation leave around a
// line. Tabs stay, since they may part empty cells.
func clean(text string) string {
	if text = strings.Trim(text, " \x00\r\n\x1a\ufeff"); strings.TrimSpace(text) == "" {
		return ""
	}
	return text
}

var foreignFormats = map[string]string{"\x28\xb5\x2f\xfd": "zstd", "\xfd7zX": "xz", "BZh9": "bzip2", "PK\x03\x04": "zip or xlsx"}

// decode returns the text of r, without gzip or UTF-16.
func decode(r io.Reader) (io.Reader, error) {
	in := bufio.NewReaderSize(r, 32<<10)
	head, _ := in.Peek(4) // reading meets the error again
	if name, ok := foreignFormats[string(head)]; ok {
		return nil, fmt.Errorf("this is a %s file; give the log as text or gzip", name)
	}
	switch string(head[:min(len(head), 2)]) {
	case "\xff\xfe":
		return &utf16Reader{in: in, order: binary.LittleEndian}, nil
	case "\xfe\xff":
		return &utf16Reader{in: in, order: binary.BigEndian}, nil
	case "\x1f\x8b":
		if _, twice := r.(*gzip.Reader); twice {
			return nil, errors.New("this is compressed twice; pipe it through zcat")
		}
		unzipped, err := gzip.NewReader(in)
		if err != nil {
			return nil, err
		}
		return decode(unzipped)
	}
	return in, nil
}

func explain(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("the gzip data is cut short; to replay what there is, pipe it through zcat")
	}
	return err
}

// A utf16Reader turns UTF-16 into UTF-8.
type utf16Reader struct {
	in    *bufio.Reader
	order binary.ByteOrder
	out   bytes.Buffer
}

func (u *utf16Reader) Read(p []byte) (int, error) {
	if u.out.Len() == 0 {
		b, err := u.in.Peek(4096)
		units := make([]uint16, len(b)/2)
		if n := len(units); n == 0 {
			return 0, err
		} else if n > 1 && u.order.Uint16(b[2*n-2:])>>10 == 0xd800>>10 { // the first half of a pair
			units = units[:n-1]
		}
		_ = binary.Read(u.in, u.order, units) // they are buffered
		u.out.WriteString(string(utf16.Decode(units)))
	}
	return u.out.Read(p)
}
