// Command soak floods a limiter with one-shot keys, beside steady clients and
// throttled abusers, and checks its promises about admission and memory.
// It exits with status 1 if one is broken. `make soak` runs it.
package main

import (
	"encoding/binary"
	"flag"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

const (
	clients = 1000 // steady ones, and as many abusers

	// A token takes longer to come back than a run lasts, so that every flood
	// key stays in use and the right counts are known exactly.
	refill = time.Hour
	burst  = 100
	// A steady client spends this much at the start, and then one unit at a
	// time up to its burst. It is never refused, so only its usage protects it.
	steadyStart = 10
)

// skipClock is real time that can leap forward, to let every key expire.
type skipClock struct{ skipped atomic.Int64 }

func (c *skipClock) Now() time.Time { return time.Now().Add(time.Duration(c.skipped.Load())) }

type soak struct {
	limiter *weir.Limiter
	turn    int

	steady [clients]atomic.Int64 // units asked for
	// Counts of violated guarantees.
	lockedOut, abusersFreed, steadyRefused atomic.Int64
	abuses                                 atomic.Int64

	peaks peaks
}

func main() {
	keys := flag.Int("keys", 50_000_000, "one-shot keys")
	maxKeys := flag.Int("max-keys", 1<<20, "the table's MaxKeys")
	goroutines := flag.Int("goroutines", 10_000, "callers")
	turn := flag.Int("turn", 1, "requests before a caller yields, as a server's goroutine waits for the next; 0 for never")
	flag.Parse()
	if *keys < 1 || *goroutines < 1 || *maxKeys < 16*clients {
		fmt.Fprintf(os.Stderr, "soak: -keys and -goroutines must be positive, and -max-keys at least %d\n", 16*clients)
		os.Exit(2)
	}
	if !run(*keys, *maxKeys, *goroutines, *turn) {
		os.Exit(1)
	}
}

func run(keys, maxKeys, goroutines, turn int) bool {
	clock := new(skipClock)
	limiter, err := weir.New(weir.Config{
		Rules:   []weir.Rule{weir.TokenBucket(1, refill, burst)},
		MaxKeys: maxKeys, Clock: clock, SweepInterval: time.Second,
	})
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return false
	}
	defer func() { _ = limiter.Close() }()
	s := &soak{limiter: limiter, turn: turn}

	// The runtime keeps a record of each goroutine for good, so they start
	// before the baseline is taken.
	var callers sync.WaitGroup
	begin := make(chan struct{})
	for g := range goroutines {
		callers.Go(func() {
			<-begin
			s.call(g, goroutines, keys)
		})
	}
	baseline := liveHeap()
	s.introduceClients()
	start := time.Now()
	close(begin)
	callers.Wait()
	elapsed, stats := time.Since(start), limiter.Stats()
	forgiven := s.forgiven()

	clock.skipped.Store(int64(burst * refill))
	for deadline := time.Now().Add(30 * time.Second); limiter.Len() > 0 && time.Now().Before(deadline); {
		time.Sleep(100 * time.Millisecond) // the background sweeper does it
	}
	left, final := limiter.Len(), liveHeap()

	fmt.Printf("GOMAXPROCS %d: %d one-shot keys from %d goroutines in %v; %d evicted; %d calls by abusers\n",
		runtime.GOMAXPROCS(0), keys, goroutines, elapsed.Round(time.Millisecond), stats.Evicted, s.abuses.Load())
	ok := true
	check := func(holds bool, finding string) {
		verdict := "ok  "
		if !holds {
			verdict, ok = "FAIL", false
		}
		fmt.Println(verdict, finding)
	}
	none := func(what string, n int64) { check(n == 0, fmt.Sprintf("%s: %d", what, n)) }
	check(stats.Evicted > 0 && s.abuses.Load() > 0, "the table overflowed, and abusers called")
	none("newcomers locked out", s.lockedOut.Load())
	none("calls admitted from abusers over their limit", s.abusersFreed.Load())
	none("calls refused from steady clients within theirs", s.steadyRefused.Load())
	none("clients whose usage is not exactly what they spent", forgiven)
	check(s.peaks.keys <= maxKeys, fmt.Sprintf("peak Len: %d of %d", s.peaks.keys, maxKeys))
	check(s.peaks.heap <= 4*s.peaks.table, fmt.Sprintf("peak heap: %.1f MB, %.2fx the table's %.1f MB (limit 4x)",
		mb(s.peaks.heap), mb(s.peaks.heap)/mb(s.peaks.table), mb(s.peaks.table)))
	check(left == 0 && final <= baseline+s.peaks.table/20,
		fmt.Sprintf("after expiry: %d keys, heap %.1f MB against %.1f MB at the start", left, mb(final), mb(baseline)))
	return ok
}

func key(buf *[9]byte, kind byte, i int) []byte {
	buf[0] = kind
	binary.LittleEndian.PutUint64(buf[1:], uint64(i))
	return buf[:]
}

func (s *soak) introduceClients() {
	var buf [9]byte
	for i := range clients {
		s.limiter.Take(string(key(&buf, 's', i)), steadyStart)
		s.steady[i].Store(steadyStart)
		// An abuser is refused with only one unit in use, as a flood key has,
		// so nothing but the refusal protects it.
		s.limiter.Take(string(key(&buf, 'a', i)), 1)
		s.limiter.Take(string(key(&buf, 'a', i)), burst)
	}
}

// call is one goroutine's share of the traffic.
func (s *soak) call(first, step, keys int) {
	var buf [9]byte
	var abuses int64
	for i, n := first, first; i < keys; i, n = i+step, n+1 {
		if !s.limiter.Allow(string(key(&buf, 'f', i))) {
			s.lockedOut.Add(1)
		}
		client := n / 16 % clients
		if n%16 == 0 {
			if abuses++; s.limiter.Take(string(key(&buf, 'a', client)), burst).Allowed {
				s.abusersFreed.Add(1)
			}
		}
		// Steady clients spread their burst over the whole run.
		if spent := &s.steady[client]; n%16 == 8 && spent.Load() < steadyStart+int64(i/(keys/burst+1)) {
			if spent.Add(1) <= burst && !s.limiter.Allow(string(key(&buf, 's', client))) {
				s.steadyRefused.Add(1)
			}
		}
		if n%1024 == 1 {
			s.peaks.sample(s.limiter)
		}
		if s.turn > 0 && n%s.turn == 0 {
			runtime.Gosched()
		}
	}
	s.abuses.Add(abuses)
}

// forgiven counts the clients whose usage differs from what they spent.
func (s *soak) forgiven() (n int64) {
	var buf [9]byte
	for i := range clients {
		if s.limiter.Peek(string(key(&buf, 's', i)), 0).Remaining != burst-min(s.steady[i].Load(), burst) {
			n++
		}
		if s.limiter.Peek(string(key(&buf, 'a', i)), 0).Remaining != burst-1 {
			n++
		}
	}
	return n
}
