//go:build !purego

package weir

import (
	"os"
	"strings"
	"sync"
)

// readCounter is RDTSC, which the processor may run ahead of earlier loads.
func readCounter() uint64

// readCounterOrdered is RDTSC with nothing reordered across it.
func readCounterOrdered() uint64

// counterIsUsable reports whether the kernel keeps time by the counter, which
// it does only if that runs at one rate and agrees between cores.
var counterIsUsable = sync.OnceValue(func() bool {
	source, err := os.ReadFile("/sys/devices/system/clocksource/clocksource0/current_clocksource")
	return err == nil && strings.TrimSpace(string(source)) == "tsc"
})
