// Package accesslog reads requests from web servers' access logs: common and
// combined logs, JSON lines and CSV, plain or compressed with gzip.
package accesslog

import "io"

// An Event is one request.
type Event struct {
	UnixNano int64
	Key      []byte // valid until the next call of Next
	Cost     int64
}

// A Problem is a line that could not be read.
type Problem struct {
	Line   int64
	Reason string
	Text   string
}

// A Summary says what a Reader has read so far.
type Summary struct {
	Name, Format                       string
	Lines, Events, Unreadable, TooLong int64
	Examples                           []Problem
}

// A Reader reads the requests of one log.
type Reader struct{ sum Summary }

// NewReader returns a Reader of r.
func NewReader(r io.Reader, name string, o Options) (*Reader, error) { return &Reader{}, o.Validate() }

// Next returns the next request.
func (r *Reader) Next() (Event, error) { return Event{}, io.ErrNoProgress }

// Summary returns the counts so far.
func (r *Reader) Summary() Summary { return r.sum }
