//go:build !purego && !race

package weir

import (
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// lookup is glanceInGo in one piece, for a clock that has calibrated its counter.
// For any other it jumps there. It gives no spot if the counter is due to be
// anchored, and it writes nothing.
//
// The race detector cannot see that a load in assembly is atomic, and would
// report what follows it, so it gets the Go.
//
//go:noescape
func lookup(tb *table, key string, long uint64) (tag uint64, e entry)

// The compiler tells the assembly the field offsets and constants of this package
// alone, so it declares again those that the assembly needs from others.
//
//nolint:unused // the assembly uses them
type (
	asmHasher      keyhash.Hasher
	asmTSC         tsc.Clock
	asmCalibration tsc.Calibration
	asmDirectory   slots.Directory
	asmEntry       slots.Entry
)

//nolint:unused // the assembly uses them
const (
	asmScrambler = keyhash.Scrambler
	asmFirst     = slots.First
)
