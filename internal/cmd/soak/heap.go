package main

import (
	"runtime"
	"runtime/metrics"
	"sync"

	"github.com/weir/weir"
)

// peaks holds the greatest figures seen. The callers themselves take the
// samples, as a goroutine of its own would wait its turn behind all of them.
type peaks struct {
	mu          sync.Mutex
	keys        int
	heap, table int64
	samples     [1]metrics.Sample
}

// sample takes a sample, unless another caller is doing so.
func (p *peaks) sample(l *weir.Limiter) {
	if !p.mu.TryLock() {
		return
	}
	defer p.mu.Unlock()
	stats := l.Stats()
	p.keys, p.table, p.heap = max(p.keys, stats.Keys), max(p.table, stats.Bytes), max(p.heap, p.heapInUse())
}

// heapInUse returns the bytes of all objects, garbage included.
func (p *peaks) heapInUse() int64 {
	p.samples[0].Name = "/memory/classes/heap/objects:bytes"
	metrics.Read(p.samples[:])
	return int64(p.samples[0].Value.Uint64())
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC()
	return new(peaks).heapInUse()
}

func mb(bytes int64) float64 { return float64(bytes) / 1e6 }
