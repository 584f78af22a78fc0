package replay

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"
)

const (
	batchSize   = 1024
	maxProblems = 5

	// The times that a limiter takes as they are: 1950 to 2200, less a day.
	minTime = -631_065_600 * int64(time.Second)
	maxTime = 7_258_032_000 * int64(time.Second)
)

// An Event is one request.
type Event struct {
	UnixNano int64
	Key      string
	Cost     int64
}

// A Source is one log, or one pattern of generated traffic.
type Source interface {
	// Next returns events in the source's own order, and then io.EOF.
	Next() (Event, error)
	// Summary says what has been read so far. The replay counts Requests and Late itself.
	Summary() Input
}

// An AttributeSource is a Source that can be replayed against policy files.
type AttributeSource interface {
	Source
	// Attributes returns those of the latest event: for each file in turn, a value for each of
	// its Attributes. They are valid until the next call of Next.
	Attributes() Values
}

// A feed reads a source in sorted batches, and tracks how far it has got.
type feed struct {
	source     Source
	attributes AttributeSource // the same, or nil if no attributes are needed
	// mark is the greatest median time of a batch so far. Unlike the greatest
	// time, it is not carried off by a few wild ones.
	mark int64
	done bool

	requests, late int64
	behind         int64 // the furthest that a late request trailed mark
	untimely       int64 // events outside minTime to maxTime
	problems       []Problem
	fingerprint    fingerprint
	fractions      bool // a time has not been a whole second
}

// read fills batch with the next requests, stably sorted by time. It counts and
// leaves out those before replayed, whose turn has passed.
func (f *feed) read(batch, spare []request, c *clients, lines *lineValues, replayed int64) ([]request, error) {
	batch = batch[:0]
	for range batchSize {
		e, err := f.source.Next()
		if err != nil {
			if f.done = errors.Is(err, io.EOF); f.done {
				break
			}
			return nil, fmt.Errorf("%s: %w", f.source.Summary().Name, err)
		}
		if e.UnixNano < minTime || e.UnixNano > maxTime {
			f.refuse(e)
			continue
		}
		f.requests++
		f.fingerprint.add(e)
		f.fractions = f.fractions || e.UnixNano%int64(time.Second) != 0
		if e.UnixNano < replayed {
			f.late++
			f.behind = max(f.behind, f.mark-e.UnixNano)
			continue
		}
		client, err := c.number(e.Key)
		if err != nil {
			return nil, err
		}
		var line uint32
		if f.attributes != nil {
			line = lines.add(f.attributes.Attributes())
		}
		batch = append(batch, request{e.UnixNano, e.Cost, client, line})
	}
	sortByTime(batch, spare)
	// Counting from the top ranks the lines left out lowest, so that one wild
	// time among late lines is not a median.
	if len(batch) > batchSize/2 {
		f.mark = max(f.mark, batch[len(batch)-1-batchSize/2].at)
	}
	if f.done && f.requests == 0 {
		return nil, f.nothingRead()
	}
	return batch, nil
}

func (f *feed) refuse(e Event) {
	if f.untimely++; len(f.problems) < maxProblems {
		f.problems = append(f.problems, Problem{
			f.source.Summary().Lines, "the time is not between 1950 and 2200", utc(e.UnixNano).Format(time.RFC3339),
		})
	}
}

func (f *feed) nothingRead() error {
	in := f.input()
	switch {
	case in.Lines == 0:
		return fmt.Errorf("%s has no readable line: the file is empty", in.Name)
	case len(in.Problems) == 0:
		return fmt.Errorf("%s has no readable line: there are only headers, comments or blank lines", in.Name)
	}
	p := in.Problems[0]
	err := fmt.Errorf("%s has no readable line; line %d: %s: %q", in.Name, p.Line, p.Reason, p.Text)
	if in.Hidden {
		return fmt.Errorf("%w (--show-keys shows its words)", err)
	}
	return err
}

func (f *feed) input() Input {
	in := f.source.Summary()
	in.Requests, in.Late, in.Unreadable = f.requests, f.late, in.Unreadable+f.untimely
	in.Wrappers, in.KeyFields = append([]string{}, in.Wrappers...), append([]string{}, in.KeyFields...) // not null in JSON
	in.Problems = append(append([]Problem{}, f.problems...), in.Problems...)
	slices.SortFunc(in.Problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	in.Problems = in.Problems[:min(len(in.Problems), maxProblems)]
	return in
}

func utc(unixNano int64) time.Time { return time.Unix(0, unixNano).UTC() }
