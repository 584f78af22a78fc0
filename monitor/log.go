package monitor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/weir/weir"
)

// The kinds of log record. Each has its own rate limit, and its own counter in
// logger.skipped.
const (
	logDenials = iota
	logErrors
)

var budgetKeys = [...]string{logDenials: "denials", logErrors: "errors"}

// A logger writes records at a bounded rate, and says in each how many it has
// left out since the last.
type logger struct {
	out     *slog.Logger
	budget  *weir.Limiter
	skipped counters
	names   *namer
}

// newLogger returns nil if c has no Logger.
func newLogger(c Config, names *namer) (*logger, error) {
	budget, err := weir.New(weir.Config{Rules: []weir.Rule{c.LogLimit}, MaxKeys: 16, SweepInterval: -1})
	if err != nil {
		return nil, fmt.Errorf("monitor: LogLimit: %w", err)
	}
	if c.Logger == nil {
		return nil, nil
	}
	return &logger{c.Logger.With("limiter", c.Name), budget, newCounters(), names}, nil
}

func (l *logger) admits(ctx context.Context, level slog.Level, kind int) bool {
	if !l.out.Enabled(ctx, level) {
		return false
	}
	if !l.budget.Allow(budgetKeys[kind]) {
		l.skipped.add(kind)
		return false
	}
	return true
}

func (l *logger) denial(ctx context.Context, key string, n int64, rule string, d *weir.Decision) {
	if !l.admits(ctx, slog.LevelInfo, logDenials) {
		return
	}
	l.out.LogAttrs(ctx, slog.LevelInfo, "rate limit denial",
		slog.String("key", l.names.name(key)),
		slog.String("rule", rule),
		slog.String("reason", d.Reason.String()),
		slog.Int64("cost", n),
		slog.Duration("retry_after", d.RetryAfter),
		slog.Bool("shadow", d.Allowed),
		slog.Int64("skipped", l.skipped.drain(logDenials)))
}

func (l *logger) failure(ctx context.Context, op, key string, err error) {
	if !l.admits(ctx, slog.LevelError, logErrors) {
		return
	}
	if text := l.names.errorText(err, key); text != err.Error() {
		err = errors.New(text)
	}
	l.out.LogAttrs(ctx, slog.LevelError, "rate limit backend failed",
		slog.String("op", op),
		slog.Any("error", err),
		slog.Int64("skipped", l.skipped.drain(logErrors)))
}
