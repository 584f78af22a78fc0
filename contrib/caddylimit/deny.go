package caddylimit

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

// deny makes a denial a handler error, so that handle_errors answers it.
func (h *Handler) deny(w http.ResponseWriter, r *http.Request, d weir.Decision) {
	c, early := callOf(r.Context()), isEarlyData(r)
	if early && d.Reason != weir.ReasonBlocked {
		// The client sends it again after the handshake, and only then can it be held or banned.
		w.Header().Del("Retry-After")
		c.err = caddyhttp.Error(http.StatusTooEarly, errors.New("the request is near or over a limit, and came as early data"))
		return
	}
	claim, wait := c.claims[d.Claim], d.RetryAfter
	name := h.zoneOf(claim).name
	if h.Jitter > 0 && wait < weir.Never {
		wait += time.Duration(min(float64(wait)*h.Jitter*rand.Float64(), float64(weir.Never-wait)))
		w.Header().Set("Retry-After", strconv.FormatFloat(max(math.Ceil(wait.Seconds()), 1), 'f', 0, 64))
	}
	replacerOf(r).Set("http.rate_limit.exceeded.name", name)
	if !early { // a firewall may act on the address
		h.announce(r, name, claim.Key, wait)
	}
	c.err = caddyhttp.Error(http.StatusTooManyRequests, fmt.Errorf("the limit of zone %q was exceeded", name))
}

// ban returns the length of the ban for a claim that has exceeded a rule.
func (h *Handler) ban(c weir.Claim) time.Duration {
	if _, spared := c.Backend.(*weir.Wrapper); spared {
		return 0
	}
	return time.Duration(h.zoneOf(c).Ban)
}

// spare returns a backend whose claims earn no ban. A ban is chosen by the claim alone, so the
// mark has to be on that.
func spare(b weir.Backend) weir.Backend {
	return weir.Wrap(b, func(ctx context.Context, c *weir.Call) { c.Next(ctx) })
}

// announce logs a denial and emits its event. Both have caddy-ratelimit's fields, in its order,
// since people's filters for fail2ban are written for those.
func (h *Handler) announce(r *http.Request, zone, key string, wait time.Duration) {
	remote, _, err := net.SplitHostPort(r.RemoteAddr)
	if err != nil {
		remote = r.RemoteAddr
	}
	if h.denials.admits(r) {
		fields := []zap.Field{zap.String("zone", zone), zap.Duration("wait", wait), zap.String("remote_ip", remote)}
		if h.LogKey {
			fields = append(fields, zap.String("key", key))
		}
		h.denials.logger.Info("rate limit exceeded", fields...)
	}
	const event = "rate_limit_exceeded"
	if h.events.ShouldEmit(event) {
		h.events.Emit(h.ctx, event, map[string]any{"zone": zone, "wait": wait, "remote_ip": remote})
	}
}

// A denialLog bounds the lines that a flood of denials can write. Each address has a budget of
// its own, so that a loud one does not hide the others from a firewall.
type denialLog struct {
	logger         *zap.Logger
	byAddress, all *weir.Limiter
}

// denialLogger gives the log the name that it has in caddy-ratelimit. It is not registered.
type denialLogger struct{}

func (denialLogger) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.rate_limit"}
}

func newDenialLog(ctx caddy.Context) (*denialLog, error) {
	// Without a sweeper they need no closing, and idle keys go when the table is full.
	byAddress, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(10, time.Second, 100)}, MaxKeys: 4096, SweepInterval: -1})
	if err != nil {
		return nil, err
	}
	all, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1000, time.Second, 1000)}, MaxKeys: 16, SweepInterval: -1})
	return &denialLog{ctx.Logger(denialLogger{}), byAddress, all}, err
}

func (l *denialLog) admits(r *http.Request) bool {
	address, _ := httplimit.RemoteIP(r) // it never fails
	return l.byAddress.Allow(address) && l.all.Allow("")
}
