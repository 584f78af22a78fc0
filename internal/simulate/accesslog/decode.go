package accesslog

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"unicode/utf16"
	"unicode/utf8"
)

const byteOrderMark = "\ufeff"

var foreignFormats = []struct{ magic, name string }{
	{"\x28\xb5\x2f\xfd", "zstd"}, {"\xfd7zXZ", "xz"}, {"BZh91AY", "bzip2"}, {"PK\x03\x04", "zip or xlsx"}, {"\x1f\x8b", "twice-compressed gzip"},
}

// decode returns the text of r, without gzip or UTF-16.
func decode(r io.Reader) (io.Reader, error) {
	in := bufio.NewReaderSize(r, 32<<10)
	head, err := in.Peek(8)
	if bytes.HasPrefix(head, []byte("\x1f\x8b")) {
		unzipped, zipErr := gzip.NewReader(in)
		if zipErr != nil {
			return nil, gzipError(zipErr)
		}
		in = bufio.NewReader(gzipReader{unzipped})
		head, err = in.Peek(8)
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	for _, f := range foreignFormats {
		if bytes.HasPrefix(head, []byte(f.magic)) {
			return nil, fmt.Errorf("this is a %s file; give the log as text or gzip", f.name)
		}
	}
	for _, order := range []binary.ByteOrder{binary.LittleEndian, binary.BigEndian} {
		if isUTF16(head, order) {
			return &utf16Reader{in: in, order: order}, nil
		}
	}
	return in, nil
}

// isUTF16 looks for a byte order mark, or else four ASCII characters.
func isUTF16(head []byte, order binary.ByteOrder) bool {
	if len(head) >= 2 && order.Uint16(head) == 0xfeff {
		return true
	}
	for i := 0; i+1 < len(head); i += 2 {
		if c := order.Uint16(head[i:]); c == 0 || c >= utf8.RuneSelf {
			return false
		}
	}
	return len(head) == 8
}

type gzipReader struct{ r *gzip.Reader }

func (g gzipReader) Read(p []byte) (int, error) {
	n, err := g.r.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = gzipError(err)
	}
	return n, err
}

func gzipError(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("the gzip data is cut short; to replay what there is, pipe it through zcat")
	}
	return fmt.Errorf("cannot read the gzip data: %w", err)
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
		if len(b) < 2 || err != nil && !errors.Is(err, io.EOF) {
			return 0, err
		}
		i := 0
		for ; i+1 < len(b) && i < 4092; i += 2 { // leaves room for a pair's second half
			c := rune(u.order.Uint16(b[i:]))
			if utf16.IsSurrogate(c) && i+3 < len(b) {
				if c = utf16.DecodeRune(c, rune(u.order.Uint16(b[i+2:]))); c != utf8.RuneError {
					i += 2
				}
			}
			u.out.WriteRune(c)
		}
		_, _ = u.in.Discard(i) // they are buffered
	}
	return u.out.Read(p)
}
