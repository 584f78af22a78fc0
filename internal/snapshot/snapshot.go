// Package snapshot is the byte format of a saved limiter, which docs/internals/formats.md
// specifies. It holds units and times, and knows nothing of how a table stores them.
//
// This file has the frames and their checksums, and section.go what a frame holds.
package snapshot

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/cespare/xxhash/v2"
)

const (
	magic   = "weirsnap"
	version = 1
)

// A Snapshot is the secret from which the tags were made, and the keys.
type Snapshot struct {
	Seed     [32]byte
	Sections []Section
}

// Damaged returns the error for a snapshot that holds something impossible.
func Damaged(what string) error {
	return fmt.Errorf("weir: the snapshot is damaged: %s; %s", what, remedy)
}

const remedy = "use another copy, or start without it"

// A Writer writes a snapshot, with one call of its io.Writer for each section.
type Writer struct {
	to      io.Writer
	digest  *xxhash.Digest
	pending []byte
	hashed  int // how much of pending the digest has seen
}

// NewWriter returns a Writer for a snapshot whose tags were made from seed.
func NewWriter(to io.Writer, seed [32]byte) *Writer {
	w := &Writer{to: to, digest: xxhash.New(), pending: binary.LittleEndian.AppendUint32([]byte(magic), version)}
	w.frame(seed[:])
	return w
}

// Write writes a section, and keeps none of its memory.
func (w *Writer) Write(s *Section) error {
	w.frame(s.encode()...)
	return w.flush()
}

// Close ends the snapshot, which is cut short until then.
func (w *Writer) Close() error {
	w.frame()
	return w.flush()
}

// frame adds a frame that holds the parts, one after another.
func (w *Writer) frame(parts ...[]byte) {
	var size uint64
	for _, part := range parts {
		size += uint64(len(part))
	}
	w.pending = binary.LittleEndian.AppendUint64(w.pending, size)
	w.checksum()
	for _, part := range parts {
		w.pending = append(w.pending, part...)
	}
	w.checksum()
}

// checksum adds the hash of every byte so far, apart from the earlier checksums.
func (w *Writer) checksum() {
	_, _ = w.digest.Write(w.pending[w.hashed:]) // never fails
	w.pending = binary.LittleEndian.AppendUint64(w.pending, w.digest.Sum64())
	w.hashed = len(w.pending)
}

func (w *Writer) flush() error {
	n, err := w.to.Write(w.pending)
	if err == nil && n < len(w.pending) {
		err = io.ErrShortWrite
	}
	if w.pending, w.hashed = w.pending[:0], 0; err != nil {
		return fmt.Errorf("weir: writing the snapshot: %w", err)
	}
	return nil
}

// Read reads a snapshot, which must be all that is left of from. It checks every
// checksum, and everything in a section but the usage in its columns.
func Read(from io.Reader) (*Snapshot, error) {
	r := reader{from: from, digest: xxhash.New()}
	if err := r.header(); err != nil {
		return nil, err
	}
	snap := new(Snapshot)
	seed, err := r.frame()
	if err != nil {
		return nil, err
	}
	if copy(snap.Seed[:], seed); len(seed) != len(snap.Seed) {
		return nil, Damaged(fmt.Sprintf("its secret has %d bytes", len(seed)))
	}
	for {
		start := r.offset
		body, err := r.frame()
		if err != nil {
			return nil, err
		}
		if len(body) == 0 {
			break
		}
		s, ok := decodeSection(body)
		if !ok {
			return nil, Damaged(fmt.Sprintf("the section at byte %d is malformed", start))
		}
		snap.Sections = append(snap.Sections, s)
	}
	switch more, err := r.read(1); {
	case len(more) > 0:
		return nil, Damaged(fmt.Sprintf("more follows its end at byte %d", r.offset-1))
	case !errors.Is(err, errCutShort):
		return nil, err
	}
	return snap, nil
}

var errCutShort = errors.New("weir: the snapshot is cut short")

type reader struct {
	from   io.Reader
	digest *xxhash.Digest
	offset int64
}

func (r *reader) header() error {
	head, err := r.read(uint64(len(magic)) + 4)
	if start := string(head[:min(len(head), len(magic))]); start != magic[:len(start)] {
		return fmt.Errorf("weir: the input is not a snapshot: it begins with %q; give the bytes that Save wrote", start)
	}
	if err != nil {
		return err
	}
	if v := binary.LittleEndian.Uint32(head[len(magic):]); v > version {
		return fmt.Errorf("weir: the snapshot is of a later version: it has format %d, and this release reads format %d; upgrade weir, or start without it", v, version)
	} else if v == 0 {
		return Damaged("it has format 0")
	}
	_, _ = r.digest.Write(head) // never fails
	return nil
}

// frame returns what the next frame holds. Its length has a checksum of its own, so
// that a damaged length is not taken for a snapshot that is cut short.
func (r *reader) frame() ([]byte, error) {
	size, err := r.checked(8)
	if err != nil {
		return nil, err
	}
	return r.checked(binary.LittleEndian.Uint64(size))
}

// checked returns the next n bytes, and checks the checksum that follows them.
func (r *reader) checked(n uint64) ([]byte, error) {
	start := r.offset
	b, err := r.read(min(n, 1<<63) + 8)
	if err != nil {
		return nil, err
	}
	if _, _ = r.digest.Write(b[:n]); binary.LittleEndian.Uint64(b[n:]) != r.digest.Sum64() {
		return nil, Damaged(fmt.Sprintf("bytes %d to %d fail their checksum", start, r.offset))
	}
	return b[:n], nil
}

// read returns the next n bytes, or those that there are and an error. It takes
// memory as they arrive, since n may be false.
func (r *reader) read(n uint64) (b []byte, err error) {
	const firstStep = 64 << 10
	for uint64(len(b)) < n {
		step := int(min(n-uint64(len(b)), uint64(max(len(b), firstStep))))
		b = slices.Grow(b, step)
		got, err := io.ReadFull(r.from, b[len(b):len(b)+step])
		b, r.offset = b[:len(b)+got], r.offset+int64(got)
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return b, fmt.Errorf("%w: it ends after %d bytes; %s", errCutShort, r.offset, remedy)
		} else if err != nil {
			return b, fmt.Errorf("weir: reading the snapshot: %w", err)
		}
	}
	return b, nil
}
