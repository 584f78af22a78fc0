package main

import (
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/statedir"
	"github.com/weir/weir/statefile"
)

// A state is where the proxy keeps its counts across restarts: a file or, under --policy, a directory.
type state struct {
	path      string // empty: nowhere
	isDefault bool   // the proxy chose the path, so it makes the directory and says where
	interval  time.Duration
}

// locate returns the whole path. A default one is only a name until then.
func (s state) locate() (string, error) {
	if !s.isDefault {
		return s.path, nil
	}
	return statedir.Path(s.path)
}

// A stateError says all that is needed about a state file, in terms of flags.
type stateError struct{ error }

// open returns a limiter that is kept in the file with this suffix, and the function that closes both.
func (s state) open(c weir.Config, suffix string, logger *log.Logger) (*weir.Limiter, func() error, error) {
	const remedy = "give --state FILE in a directory that the proxy can write to, or --state none to lose the counts at each restart"
	path, err := s.locate()
	if err != nil {
		return nil, nil, stateError{fmt.Errorf("%w; %s", err, remedy)}
	}
	limiter, done, err := statefile.Open(path+suffix, c, statefile.Options{Interval: s.interval, OnError: func(err error) { logger.Print(err) }})
	if err == nil {
		if s.isDefault {
			logger.Printf("saving the counts in %s; see --state", path+suffix)
		}
		return limiter, done, nil
	}
	text := strings.TrimPrefix(err.Error(), "statefile: ")
	switch {
	case errors.Is(err, statefile.ErrTaken):
		text += "; start this proxy once that one has exited, or give it a --state FILE of its own"
	case errors.As(err, new(*fs.PathError)), errors.As(err, new(*os.LinkError)):
		text += "; " + remedy
	default:
		text = "--state " + text
	}
	return nil, nil, stateError{errors.New(text)}
}
