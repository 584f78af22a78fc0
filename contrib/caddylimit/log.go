package caddylimit

import (
	"context"
	"errors"
	"log/slog"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/weir/weir/fleet"
)

// This file has what a store logs. It outlives configurations, and so their logs.

// logger follows the current configuration's default log.
func (s *store) logger() *zap.Logger {
	return caddy.Log().Named("weir").With(zap.String("zone", s.zone))
}

func (s *store) logFailedSave(err error) {
	s.logger().Error("cannot save the counts, so a restart will lose them", zap.Error(err))
}

// logError logs what a policy reports, which is all from its guards.
func (s *store) logError(err error) {
	message := "Redis did not answer, so the fallback stands in"
	if errors.Is(err, fleet.ErrDropped) {
		message = "some usage, bans or resets will not reach Redis"
	}
	s.logger().Error(message, zap.Error(reworded(s.zone, err)))
}

// currentLog is a [slog.Handler] for monitors, which writes to the log of the hold in force.
type currentLog struct {
	store *store
	with  []func(slog.Handler) slog.Handler
}

func (l currentLog) Enabled(ctx context.Context, level slog.Level) bool {
	return l.store.log.Load().Enabled(ctx, level)
}

func (l currentLog) Handle(ctx context.Context, r slog.Record) error {
	h := l.store.log.Load().Handler()
	for _, with := range l.with {
		h = with(h)
	}
	return h.Handle(ctx, r)
}

func (l currentLog) WithAttrs(attrs []slog.Attr) slog.Handler {
	return currentLog{l.store, append(slices.Clip(l.with), func(h slog.Handler) slog.Handler { return h.WithAttrs(attrs) })}
}

func (l currentLog) WithGroup(name string) slog.Handler {
	return currentLog{l.store, append(slices.Clip(l.with), func(h slog.Handler) slog.Handler { return h.WithGroup(name) })}
}
