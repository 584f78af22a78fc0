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
)

// foreignFormats are those that cannot be read, by their first four bytes.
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

// explain returns an error from reading a log in words that say what to do.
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
		if err := u.convert(); err != nil {
			return 0, err
		}
	}
	return u.out.Read(p)
}

// convert moves some whole characters from in to out.
func (u *utf16Reader) convert() error {
	b, err := u.in.Peek(4096)
	n := len(b) / 2
	if n == 0 {
		return err
	}
	last := u.order.Uint16(b[2*n-2:])
	if beginsPair := last >= 0xd800 && last < 0xdc00; beginsPair && n > 1 {
		n--
	}
	units := make([]uint16, n)
	_ = binary.Read(u.in, u.order, units) // they are buffered
	u.out.WriteString(string(utf16.Decode(units)))
	return nil
}
