//go:build !purego

package tsc

import (
	"os"
	"strings"
	"sync"
)

// Read is RDTSC, which the processor may run ahead of earlier loads.
func Read() uint64

// ReadOrdered is RDTSC with nothing reordered across it.
func ReadOrdered() uint64

// IsUsable reports whether the kernel keeps time by the counter, which
// it does only if that runs at one rate and agrees between cores.
var IsUsable = sync.OnceValue(func() bool {
	source, err := os.ReadFile("/sys/devices/system/clocksource/clocksource0/current_clocksource")
	return err == nil && strings.TrimSpace(string(source)) == "tsc"
})
