//go:build unix

package outage

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"io"
	"strconv"
	"strings"
)

// This file reads what passes between a limiter and its server. It follows RESP, and
// contrib/redislimit/wire.go.

const (
	opTake    = 1
	opReserve = 4
	// requestHead is the bytes of a request up to the end of its units, and one more.
	requestHead = 14
)

// A frame is one RESP value.
type frame struct {
	raw   []byte
	texts []string // its bulk strings, in order
}

func readFrame(in *bufio.Reader) (f frame, err error) {
	for values := 1; values > 0; values-- {
		line, err := in.ReadBytes('\n')
		if err != nil {
			return frame{}, err
		}
		f.raw = append(f.raw, line...)
		switch n, _ := strconv.Atoi(string(bytes.TrimSpace(line[1:]))); {
		case n < 0:
		case line[0] == '*' || line[0] == '~':
			values += n
		case line[0] == '%':
			values += 2 * n
		case line[0] == '$' || line[0] == '=':
			text := make([]byte, n+len("\r\n"))
			if _, err := io.ReadFull(in, text); err != nil {
				return frame{}, err
			}
			f.raw, f.texts = append(f.raw, text...), append(f.texts, string(text[:n]))
		}
	}
	return f, nil
}

func (f frame) isError() bool { return bytes.HasPrefix(f.raw, []byte("-")) }

// A request is one operation of a script call.
type request struct {
	name  string // as storedName gives it
	op    byte
	units int64
}

// requests returns those of a script call from a limiter with DisableMigration, which has one
// for each key. Other commands have none.
func (f frame) requests() (all []request) {
	if len(f.texts) == 0 || !strings.HasPrefix(strings.ToUpper(f.texts[0]), "EVAL") {
		return nil
	}
	count, _ := strconv.Atoi(f.texts[2])
	packed := []byte(f.texts[len(f.texts)-1])
	if len(packed) < count*requestHead { // It is the script that asks about the server.
		return nil
	}
	for i, name := range f.texts[3 : 3+count] {
		q := packed[i*len(packed)/count:]
		all = append(all, request{untagged(name), q[0], int64(binary.BigEndian.Uint64(q[6:]) >> 8)})
	}
	return all
}

// storedName returns the name under which the server has a key, less its hash tag.
func storedName(prefix, key string) string {
	sum := sha256.Sum256([]byte(key))
	return prefix + ":" + base64.RawURLEncoding.EncodeToString(sum[:18])
}

func untagged(name string) string {
	name, _, _ = strings.Cut(name, "{")
	return name
}
