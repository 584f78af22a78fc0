package main

import (
	"errors"
	"fmt"
	"io/fs"
	"log"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/savefile"
)

// bansSuffix follows the state file's name in that of the file for a concurrency rule's
// limiter. Only its bans outlast the proxy.
const bansSuffix = ".bans"

// A state is where the proxy keeps its counts across restarts.
type state struct {
	path      string // empty: nowhere
	isDefault bool   // the proxy chose the path, so it makes the directory and says where
	interval  time.Duration
	saved     []savedLimiter
}

type savedLimiter struct {
	limiter *weir.Limiter
	file    *savefile.File
}

// open returns a limiter with the counts in the file that has this suffix, or a new one if
// there is no such file. It writes nothing.
func (s *state) open(c weir.Config, suffix string) (*weir.Limiter, error) {
	if s.path == "" {
		return weir.New(c)
	}
	file := &savefile.File{Path: s.path + suffix, MakeDir: s.isDefault}
	limiter, err := file.Read(c)
	if unopened := new(*fs.PathError); errors.As(err, unopened) && (*unopened).Op == "open" {
		return nil, fmt.Errorf("%w; %s", err, stateRemedy)
	} else if err != nil {
		return nil, fmt.Errorf("--state %q was left as it is: %s", file.Path, strings.TrimPrefix(err.Error(), "weir: "))
	}
	s.saved = append(s.saved, savedLimiter{limiter, file})
	return limiter, nil
}

const stateRemedy = "give --state FILE in a directory that the proxy can write to, or --state none to lose the counts at each restart"

// keep saves the limiters before serve runs, at each interval while it does, and once it has
// returned. Their files are locked throughout.
func (s *state) keep(logger *log.Logger, serve func() error) (err error) {
	for _, l := range s.saved {
		if err := l.file.Lock(); errors.Is(err, savefile.ErrTaken) {
			return fmt.Errorf("%w; start this proxy once that one has exited, or give it a --state FILE of its own", err)
		} else if err != nil {
			return fmt.Errorf("%w; %s", l.explain(err), stateRemedy)
		}
		defer l.file.Unlock()
	}
	for _, l := range s.saved {
		if err := l.file.Save(l.limiter); err != nil {
			return fmt.Errorf("%w; %s", l.explain(err), stateRemedy)
		}
		if s.isDefault {
			logger.Printf("saving the counts in %s; see --state", l.file.Path)
		}
		stop := l.file.Keep(l.limiter, s.interval, func(err error) { logger.Print(l.explain(err)) })
		defer func() { err = errors.Join(err, l.explain(stop())) }()
	}
	return serve()
}

// explain adds the file's name to the error of a save, if there is one.
func (l savedLimiter) explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot save the counts in %q: %w", l.file.Path, err)
}
