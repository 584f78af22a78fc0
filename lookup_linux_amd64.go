//go:build !purego && !race

package weir

import (
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// lookup is lookupGeneric in assembly, with no calls, which takes over a quarter off
// Allow's time. It jumps to lookupGeneric unless the clock has a calibrated TSC and the
// key has at most keyhash.BlockSize bytes. It writes nothing, so it reports a miss if
// the TSC is due to be compared with the runtime's clock.
//
// The race detector cannot see that a load in assembly is atomic, and would report
// the accesses that follow it, so race builds use lookupGeneric.
//
//go:noescape
func lookup(tb *table, key string) (e entry)

// lookupID is lookupIDGeneric in assembly, in the same way.
//
//go:noescape
func lookupID(tb *table, id uint64) (_ uint64, e entry)

// lookupAt is lookupAtGeneric in assembly, in the same way.
//
//go:noescape
func lookupAt(tb *table, key *string, ticks *uint64) (e entry)

// go_asm.h has the field offsets and constants of this package only, so those that
// the assembly needs from other packages are declared again here.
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
	asmBlockSize = keyhash.BlockSize
	asmScrambler = keyhash.Scrambler
	asmFirst     = slots.First
	asmTouched   = slots.Touched
	asmWideShift = slots.WideShift
)
