package monitor

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/weir/weir"
)

// Config describes a [Monitor]. The zero value counts, keeps the 20 most-denied
// keys and logs nothing.
type Config struct {
	// Name identifies this limiter on a page, in a log and in metrics: at most
	// 128 bytes of printable UTF-8. Empty means "default".
	Name string
	// Shadow starts the monitor in shadow mode; see [Monitor.SetShadow].
	Shadow bool

	// TopKeys is how many of the most-denied keys a [Snapshot] lists, up to
	// 128; 0 means 20. A negative value keeps none.
	TopKeys int
	// TopWindow is how far back that list looks: it covers the current window and
	// the one before. It is at least 1 s; 0 means 5 minutes.
	TopWindow time.Duration
	// ShowKeys lists and logs every key as it is. By default only addresses are, and any
	// other key appears as a digest, since it may be a credential.
	ShowKeys bool
	// Redact, if set, names each key that is listed, logged or looked up, whatever ShowKeys
	// says. It is given the first 128 bytes, and may be called concurrently.
	Redact func(key string) string

	// Logger, if set, gets denials at level Info and the backend's errors at
	// level Error, on the goroutine of the call that met them.
	Logger *slog.Logger
	// LogLimit bounds the records of denials, and separately those of errors.
	// The zero value means "1/s burst 10".
	// It must be a rate. Each record says in skipped how many were left out before it.
	LogLimit weir.Rule
}

// complete checks c and fills in its defaults.
func (c *Config) complete() error {
	switch {
	case len(c.Name) > maxText:
		return fmt.Errorf("monitor: Name has %d bytes; use at most %d", len(c.Name), maxText)
	case !isPrintable(c.Name):
		return fmt.Errorf("monitor: Name is %q; use printable UTF-8", c.Name)
	case c.TopKeys > summarySize:
		return fmt.Errorf("monitor: TopKeys is %d; use at most %d, or a negative value for none", c.TopKeys, summarySize)
	case c.TopWindow != 0 && c.TopWindow < time.Second:
		return fmt.Errorf("monitor: TopWindow is %v; use at least 1s, or 0 for 5 minutes", c.TopWindow)
	case c.LogLimit.Algorithm == weir.AlgorithmConcurrency:
		return fmt.Errorf("monitor: LogLimit is %.200q, which limits concurrency; use a rate, such as 1/s burst 10", c.LogLimit)
	}
	c.Name = cmp.Or(c.Name, "default")
	c.TopKeys = cmp.Or(c.TopKeys, 20)
	c.TopWindow = cmp.Or(c.TopWindow, 5*time.Minute)
	c.LogLimit = cmp.Or(c.LogLimit, weir.TokenBucket(1, time.Second, 10))
	return nil
}
