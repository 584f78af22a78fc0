package main

import (
	"context"
	"errors"
	"io"

	"github.com/weir/weir/internal/show"
	"github.com/weir/weir/internal/simulate/replay"
)

func runSimulate(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	o, err := parseSimulateFlags(args)
	if err != nil {
		return usageError{err}
	}
	if err := o.readPolicies(); err != nil {
		return plainError{err}
	}
	logs, err := findLogs(o)
	if err != nil {
		return plainError{err}
	}
	if o.html != "" {
		if o.html, err = checkPagePath(o.html, logs); err != nil {
			return plainError{err}
		}
	}
	report, err := awaitReplay(ctx, o, logs, stderr)
	if err != nil {
		return plainError{err}
	}
	if o.html != "" {
		if err := writePage(o.html, report); err != nil {
			return plainError{err}
		}
	}
	if !o.json {
		_, err = io.WriteString(stdout, reportText(report))
		return err
	}
	for _, warning := range warnings(report) {
		printf(stderr, "weir simulate: %s\n", warning)
	}
	return writeJSON(stdout, report)
}

// awaitReplay replays in the background, so that it can show progress, and can
// return when ctx is done even if a read is blocked.
func awaitReplay(ctx context.Context, o simulateOptions, logs []logFile, stderr io.Writer) (*replay.Report, error) {
	var (
		report *replay.Report
		done   = make(chan error, 1)
		p      = newProgress(stderr, isTerminal(stderr), logs)
	)
	defer p.stop()
	go func() {
		var err error
		report, err = replayLogs(ctx, o, logs, &p.read)
		done <- err
	}()
	for ctx.Err() == nil {
		select {
		case <-p.ticks:
			p.show()
		case <-ctx.Done():
		case err := <-done:
			if ctx.Err() == nil {
				return report, err
			}
		}
	}
	return nil, errors.New("interrupted")
}

// A plainError is an error whose message may hold a log's or a file name's
// bytes, made safe for a terminal.
type plainError struct{ error }

func (e plainError) Error() string { return show.Text(e.error.Error()) }
func (e plainError) Unwrap() error { return e.error }
