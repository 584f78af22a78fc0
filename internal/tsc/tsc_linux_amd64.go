//go:build !purego

package tsc

import (
	"os"
	"strings"
	"sync"
)

// Read returns the TSC. The processor may read it ahead of earlier loads.
func Read() uint64

// ReadOrdered returns the TSC, with no load reordered across the reading.
func ReadOrdered() uint64

// IsUsable reports whether the kernel keeps time by the TSC, which it does only if
// the TSC runs at one rate and agrees between cores.
var IsUsable = sync.OnceValue(func() bool {
	source, err := os.ReadFile("/sys/devices/system/clocksource/clocksource0/current_clocksource")
	return err == nil && strings.TrimSpace(string(source)) == "tsc"
})
