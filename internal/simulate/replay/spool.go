package replay

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
)

// A spool keeps packed batches in a temporary file, each after its length, for
// a second pass that standard input could not give. It holds no keys.
type spool struct {
	file    *os.File
	named   bool
	batches int
	buf     []byte
}

func newSpool() (*spool, error) {
	f, err := os.CreateTemp("", "weir-replay-")
	if err != nil {
		return nil, fmt.Errorf("a suggestion with no rule needs a temporary file; set TMPDIR, or add a --rule: %w", err)
	}
	// Where an open file can lose its name, not even a kill leaves it behind.
	return &spool{file: f, named: os.Remove(f.Name()) != nil}, nil
}

func (s *spool) close() {
	_ = s.file.Close()
	if s.named {
		_ = os.Remove(s.file.Name())
	}
}

func (s *spool) add(batch []request) error {
	s.buf = pack(append(s.buf[:0], 0, 0, 0, 0), batch)
	binary.LittleEndian.PutUint32(s.buf, uint32(len(s.buf)-4))
	s.batches++
	_, err := s.file.Write(s.buf)
	return err
}

func (s *spool) each(ctx context.Context, visit func([]request) error) error {
	if _, err := s.file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	var batch []request
	for range s.batches {
		if _, err := io.ReadFull(s.file, s.buf[:4]); err != nil {
			return err
		}
		c := cursor{rest: s.buf[:binary.LittleEndian.Uint32(s.buf)]} // buf has held every batch
		if _, err := io.ReadFull(s.file, c.rest); err != nil {
			return err
		}
		for batch = batch[:0]; c.next(); {
			batch = append(batch, c.head)
		}
		if err := errors.Join(ctx.Err(), visit(batch)); err != nil {
			return err
		}
	}
	return nil
}
