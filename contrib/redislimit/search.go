package redislimit

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// A name in layout 1 holds its key's text, which may be a secret. This file searches the servers
// for such names, so that a limiter sends none unless there is something to find by them.

// A verdict is what a limiter knows of layout 1 under its old prefix.
type verdict uint8

const (
	// Under these three, names are held back, and a call that needs one waits.
	unasked   verdict = iota // the search has yet to take its first step
	searching                // it is a long one
	failed                   // it starts again once a call has shown that the server is up

	presumedNone // a marker says so, and the search goes on
	none         // this one is final
	perhapsSome  // some were found, or they cannot be searched for
)

const (
	searchGap       = time.Hour
	failedSearchGap = 10 * time.Second
	// A search that fails while calls are answered is made searchTries times, searchPause
	// apart. After that names are sent, since new keys could otherwise wait without end.
	searchTries = 3
	searchPause = 250 * time.Millisecond
	// longSearch is how many steps, besides each server's last, make a marker worth leaving.
	longSearch = 10
)

// A marker is a key under the limiter's prefix, with a field for each old prefix under which a
// long search has found nothing. It lasts 30 days from the last such search.
const (
	markerSuffix = ":no-layout-1"
	readMarker   = `return redis.call('HGET', KEYS[1], ARGV[1]) or ''`
	writeMarker  = `redis.call('HSET', KEYS[1], ARGV[1], '1') redis.call('PEXPIRE', KEYS[1], '2592000000') return ''`
	eraseMarker  = `redis.call('HDEL', KEYS[1], ARGV[1]) return ''`
)

// onMarker runs one of the marker's scripts, and returns its answer. A marker only saves time,
// so a failure is as good as its absence.
func (f *family) onMarker(script string) string {
	reply, _ := f.conn.eval(context.Background(), "EVAL", script, []string{f.prefix + markerSuffix}, f.oldPrefix(), "")
	return reply
}

func (f *family) oldPrefix() string {
	return cmp.Or(f.old.sharedPrefix, f.prefix)
}

// search publishes a new verdict. Its caller has claimed the last.
func (f *family) search(last verdict) {
	verdicts := &f.old.verdicts
	// A proxy that needs DisableBatching may pass a SCAN to only one of its servers.
	if f.singly || f.conn.eachPrimary == nil {
		verdicts.publish(perhapsSome, forever)
		return
	}
	steps, err := f.scan()
	for try := 1; last == failed && try < searchTries && isFailure(err); try++ {
		time.Sleep(searchPause)
		steps, err = f.scan()
	}
	switch now := verdicts.latest.Load().answer; {
	case err == nil:
		verdicts.publish(none, forever)
		if f.old.areGone.Store(true); steps >= longSearch {
			f.onMarker(writeMarker)
		}
	case !isFailure(err):
		if verdicts.publish(perhapsSome, searchGap); errors.Is(err, errFound) {
			f.onMarker(eraseMarker)
		}
	case now >= presumedNone:
		verdicts.publish(now, failedSearchGap)
	case last == failed:
		verdicts.publish(perhapsSome, failedSearchGap)
	default:
		verdicts.publish(failed, 0)
	}
}

// These end a scan with an answer.
var (
	errFound   = errors.New("there is a key in layout 1")
	errRefused = errors.New("SCAN is refused")
)

func isFailure(err error) bool {
	return err != nil && !errors.Is(err, errFound) && !errors.Is(err, errRefused)
}

// scan returns nil if no primary has a name in layout 1, and how many steps it took besides each
// server's last. The first of those consults the marker.
func (f *family) scan() (int64, error) {
	ctx, prefix := context.Background(), f.oldPrefix()
	pattern := escapeGlob(prefix) + ":*:[0-9a-f#][0-9a-f#]"
	var steps atomic.Int64
	var ending atomic.Pointer[error] // an answer outranks a failure, and either stops every node
	err := f.conn.eachPrimary(ctx, func(n node) error {
		for cursor := uint64(0); ending.Load() == nil; {
			if f.closed.Load() || f.dropped.Load() {
				return ErrClosed
			}
			names, next, err := n.scan(ctx, cursor, pattern)
			switch cursor = next; {
			case isRefusal(err):
				ending.Store(&errRefused)
			case err != nil:
				ending.CompareAndSwap(nil, &err)
			case slices.ContainsFunc(names, func(name string) bool { return isLayout1Name(prefix, name) }):
				ending.Store(&errFound)
			case cursor == 0:
				return nil
			case steps.Add(1) == 1:
				f.consultMarker()
			}
		}
		return nil
	})
	if end := ending.Load(); end != nil {
		err = *end
	}
	return steps.Load(), err
}

// consultMarker publishes what calls should go by during a long search, if they have no verdict.
func (f *family) consultMarker() {
	switch verdicts := &f.old.verdicts; {
	case verdicts.latest.Load().answer >= presumedNone:
	case f.onMarker(readMarker) != "":
		verdicts.publish(presumedNone, forever)
	default:
		verdicts.publish(searching, forever)
	}
}

// awaitVerdict returns one that says whether to send names. Its caller has just been answered
// by the server.
func (f *family) awaitVerdict(ctx context.Context) (verdict, error) {
	for {
		latest := f.old.verdicts.latest.Load()
		switch {
		case f.closed.Load() || f.dropped.Load():
			return 0, ErrClosed
		case latest.answer >= presumedNone:
			return latest.answer, nil
		case latest.claim():
			go f.search(latest.answer)
		}
		select {
		case <-latest.replaced:
		case <-f.conn.closed:
			return 0, ErrClosed
		case <-ctx.Done():
			return 0, fmt.Errorf("redislimit: still searching the server for keys in layout 1, which DisableMigration would skip: %w", ctx.Err())
		}
	}
}

// isLayout1Name reports whether layout1Name gives name to some key under prefix. The length at
// its end tells it from the names under a longer prefix, such as weir:zone beside weir.
func isLayout1Name(prefix, name string) bool {
	rest, ok := strings.CutPrefix(name, prefix+":")
	if digest, isLong := strings.CutSuffix(rest, ":##"); isLong {
		return ok && len(digest) == 2*sha256.Size
	}
	return ok && len(rest) >= len(":00") && name == layout1Name(prefix, rest[:len(rest)-len(":00")])
}

var escapeGlob = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`).Replace
