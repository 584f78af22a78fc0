package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"sync/atomic"

	"github.com/weir/weir/internal/simulate/accesslog"
	"github.com/weir/weir/internal/simulate/replay"
	"github.com/weir/weir/internal/simulate/traffic"
)

// A logFile is an input that has been found, but not yet opened.
type logFile struct {
	name  string
	stdin bool
	info  fs.FileInfo
}

func findLogs(o simulateOptions) (logs []logFile, err error) {
	if o.generate != "" {
		return nil, nil
	}
	if len(o.files) == 0 {
		if isTerminal(os.Stdin) {
			return nil, usageError{errors.New("no log; name a file, pipe one in, or use --generate steady")}
		}
		o.files = []string{"-"}
	}
	for _, name := range o.files {
		l, err := findLog(name)
		if err != nil {
			return nil, err
		}
		for _, other := range logs {
			if os.SameFile(l.info, other.info) {
				return nil, usageError{fmt.Errorf("%s and %s are the same file, which would count twice; name it once", other.name, l.name)}
			}
		}
		logs = append(logs, l)
	}
	return logs, nil
}

func findLog(name string) (logFile, error) {
	if name == "-" {
		info, err := os.Stdin.Stat()
		return logFile{"standard input", true, info}, err
	}
	info, err := os.Stat(name)
	var cause *fs.PathError
	switch {
	case err != nil && strings.Contains(" burst token leaky fixed sliding log calendar ", " "+name+" "):
		err = usageError{fmt.Errorf(`there is no file %q; put a rule that has spaces in quotes, as in --rule "10/s burst 20"`, name)}
	case errors.As(err, &cause):
		err = fmt.Errorf("%s: %w", name, cause.Err)
	case err == nil && info.IsDir():
		err = fmt.Errorf("%s is a directory; name the logs in it", name)
	}
	return logFile{name: name, info: info}, err
}

// replayLogs replays the logs or the generated traffic, adding to read the
// bytes that it reads.
func replayLogs(ctx context.Context, o simulateOptions, logs []logFile, read *atomic.Int64) (*replay.Report, error) {
	var sources []replay.Source
	if o.generate != "" {
		s, err := traffic.New(o.generate, o.replay.Policies[0][0])
		if err != nil {
			return nil, usageError{err}
		}
		sources = append(sources, generated{s, o.generate})
	}
	for _, l := range logs {
		f := os.Stdin
		if !l.stdin {
			var err error
			if f, err = os.Open(l.name); err != nil {
				return nil, err
			}
			defer f.Close()
		}
		r, err := accesslog.NewReader(countingReader{f, read}, l.name, o.log)
		if err != nil {
			return nil, err
		}
		sources = append(sources, r)
	}
	report, err := replay.Run(ctx, o.replay, sources...)
	if err != nil || o.generate != "" {
		return report, err
	}
	for _, note := range []string{report.KeyNote(len(o.log.IP.TrustedProxies) > 0), report.PrecisionNote()} {
		if note != "" {
			report.Notes = append(report.Notes, note)
		}
	}
	if !o.log.ShowKeys {
		hideKeys(report, o.log)
	}
	return report, nil
}

// hideKeys replaces each key in the report that may be a credential with a digest.
func hideKeys(r *replay.Report, o accesslog.Options) {
	mask := r.Mask()
	for _, p := range r.Policies {
		for i, c := range p.MostDenied {
			p.MostDenied[i].Key = o.HideKey(c.Key, mask)
		}
	}
}

type generated struct {
	*traffic.Source
	pattern string
}

func (g generated) Summary() replay.Input {
	return replay.Input{Name: g.pattern, Format: "generated"}
}

type countingReader struct {
	r    io.Reader
	read *atomic.Int64
}

func (c countingReader) Read(p []byte) (int, error) {
	n, err := c.r.Read(p)
	c.read.Add(int64(n))
	return n, err
}
