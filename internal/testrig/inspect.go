package testrig

import (
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/slots"
)

// These functions read a limiter's private fields, so that a test can assert that
// a rare path ran. No call may be under way. They panic if a field is renamed.

// field follows a path of field names, through pointers and atomic pointers.
func field(v reflect.Value, path ...string) reflect.Value {
	for _, name := range path {
		v = reflect.Indirect(v).FieldByName(name)
		if t := v.Type(); t.PkgPath() == "sync/atomic" && t.Field(t.NumField()-1).Type.Kind() == reflect.UnsafePointer {
			v = reflect.NewAt(t.Field(0).Type.Elem().Elem(), v.Field(t.NumField()-1).UnsafePointer())
		}
	}
	return v
}

// Base returns the Unix time from which l's newest state counts.
func Base(l *weir.Limiter) int64 { return field(reflect.ValueOf(l), "ruleSet", "base").Int() }

// BaseEnd returns the first Unix time at which l needs a new base.
func BaseEnd(l *weir.Limiter) int64 {
	return Base(l) + field(reflect.ValueOf(l), "ruleSet", "span").Int()
}

// TicksDivide reports whether a nanosecond is a whole number of a bucket's ticks.
func TicksDivide(r weir.Rule) bool {
	l, _ := NewFast(weir.Config{Rules: []weir.Rule{r}, MaxKeys: 1})
	return field(field(reflect.ValueOf(l), "ruleSet", "meters").Index(0), "bucket", "den").Int() == 1
}

// IsCalibrated reports whether l's clock has measured the TSC's rate.
func IsCalibrated(l *weir.Limiter) bool {
	return !field(reflect.ValueOf(l), "clock", "tsc", "Calibration").IsNil()
}

// Queues returns how many keys have a queue of waiters, by the maps and by their counts.
func Queues(l *weir.Limiter) (held, counted int) {
	sets := field(reflect.ValueOf(l), "queues", "sets")
	if sets.IsNil() {
		return 0, 0
	}
	for _, set := range sets.Elem().Seq2() {
		for range (*sync.Map)(field(set, "byTag").Addr().UnsafePointer()).Range {
			held++
		}
		counted += int((*atomic.Int32)(field(set, "count").Addr().UnsafePointer()).Load())
	}
	return held, counted
}

// SlotStats is l.Stats with only the slots' own memory in Bytes.
func SlotStats(l *weir.Limiter) weir.Stats {
	st := l.Stats()
	st.Bytes = 0
	for _, s := range field(reflect.ValueOf(l), "shards").Seq2() {
		st.Bytes += (*slots.Array)(field(s, "current", "Array").Addr().UnsafePointer()).Bytes()
	}
	return st
}
