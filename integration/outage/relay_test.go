//go:build unix

package outage

import (
	"bufio"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// tooLate is the age at which a reply may find that its client has given up. A client waits
// for a second, of which the relay does not see the two ends.
const tooLate = 600 * time.Millisecond

// A harm is what a relay does to a message.
type harm string

const (
	cut   harm = "cut"   // The connection ends.
	drop  harm = "drop"  // The message vanishes, and so do all that follow it.
	delay harm = "delay" // The message waits, and so do all that follow it.
)

// delays are all above a guard's timeout. A client waits out the short ones.
var delays = []time.Duration{150 * time.Millisecond, 250 * time.Millisecond, 350 * time.Millisecond, 1300 * time.Millisecond}

// A relay stands between clients and a server, and harms their script calls. It lets the
// server run every request that it has passed on, even if the client has left.
type relay struct {
	addr     string
	inFlight atomic.Int64 // messages that have been read from a client, and not yet disposed of

	mu      sync.Mutex
	target  string // If it is empty, connections are refused.
	harm    harm
	oneIn   int
	random  *rand.Rand
	links   map[*link]bool
	counts  map[string]int     // of events such as "cut reply"
	ops     map[byte]int       // of the requests passed on
	unheard map[string][]int64 // by stored name, the units of each take whose answer was lost
}

// A link is one client's connection.
type link struct {
	client         *net.TCPConn
	ended, stalled atomic.Bool
}

// end leaves the client able to read what has been written to it.
func (l *link) end() {
	l.ended.Store(true)
	_ = l.client.CloseWrite() // it may be closed already
}

// A message is a command on its way to the server.
type message struct {
	frame
	requests []request
	arrived  time.Time
}

func newRelay(t *testing.T, target string, seed uint64) *relay {
	choosingPort.Lock()
	defer choosingPort.Unlock()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	r := &relay{
		addr: listener.Addr().String(), target: target, random: rand.New(rand.NewPCG(seed, 0)),
		links: map[*link]bool{}, counts: map[string]int{}, ops: map[byte]int{}, unheard: map[string][]int64{},
	}
	t.Cleanup(func() { listener.Close(); r.point("") })
	go func() {
		for {
			client, err := listener.AcceptTCP()
			if err != nil {
				return
			}
			go r.serve(&link{client: client})
		}
	}()
	return r
}

// point ends every connection, and sends later ones to target.
func (r *relay) point(target string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.target = target
	for l := range r.links {
		l.end()
	}
}

// spoil harms one in so many requests and replies, until mend.
func (r *relay) spoil(h harm, oneIn int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.harm, r.oneIn = h, oneIn
}

// mend stops the harm, and ends the connections that have lost a message.
func (r *relay) mend() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.harm = ""
	for l := range r.links {
		if l.stalled.Load() {
			l.end()
		}
	}
}

func (r *relay) serve(l *link) {
	defer l.client.Close()
	r.mu.Lock()
	target := r.target
	r.links[l] = true
	r.mu.Unlock()
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.links, l)
	}()
	if target == "" {
		return
	}
	server, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	defer server.Close()

	const backlog = 1 << 12
	read, sent := make(chan message, backlog), make(chan message, backlog)
	go r.read(l, read)
	go r.forward(l, server, read, sent)
	r.answer(l, bufio.NewReader(server), sent)
}

// read notes when each command arrives, however long those before it are delayed.
func (r *relay) read(l *link, read chan<- message) {
	defer close(read)
	defer l.end()
	for in := bufio.NewReader(l.client); ; {
		f, err := readFrame(in)
		if err != nil {
			return
		}
		r.inFlight.Add(1)
		if l.ended.Load() {
			r.inFlight.Add(-1)
			continue
		}
		read <- message{f, f.requests(), time.Now()}
	}
}

func (r *relay) forward(l *link, server net.Conn, read <-chan message, sent chan<- message) {
	defer close(sent)
	open := true
	for m := range read {
		if open = open && r.spares(l, m, "request"); !open {
			r.inFlight.Add(-1)
			continue
		}
		r.mu.Lock()
		for _, q := range m.requests {
			r.ops[q.op]++
		}
		r.mu.Unlock()
		_, _ = server.Write(m.raw) // a failure shows when the reply is read
		sent <- m
	}
}

func (r *relay) answer(l *link, server *bufio.Reader, sent <-chan message) {
	open := true
	for m := range sent {
		reply, err := readFrame(server)
		if err != nil {
			l.end()
		}
		if open = open && err == nil && r.spares(l, m, "reply") && !l.ended.Load(); open {
			_, err = l.client.Write(reply.raw)
		}
		if !reply.isError() && (!open || err != nil || time.Since(m.arrived) > tooLate) {
			r.noteUnheard(m)
		}
		r.inFlight.Add(-1)
	}
}

// spares may harm a script call's request or reply, and reports whether that is to go on.
func (r *relay) spares(l *link, m message, part string) bool {
	r.mu.Lock()
	h, wait := r.harm, delays[r.random.IntN(len(delays))]
	if h == "" || len(m.requests) == 0 || r.random.IntN(r.oneIn) > 0 {
		r.mu.Unlock()
		return true
	}
	r.counts[string(h)+" "+part]++
	switch h {
	case cut:
		l.end()
	case drop:
		l.stalled.Store(true)
	}
	r.mu.Unlock()
	if h == delay {
		time.Sleep(wait)
	}
	return h == delay
}

func (r *relay) noteUnheard(m message) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, q := range m.requests {
		if q.op == opTake {
			r.unheard[q.name] = append(r.unheard[q.name], q.units)
		}
	}
}

// lost counts the takes on a stored name that the server ran, but whose answer was lost.
func (r *relay) lost(name string) (takes int, units int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, n := range r.unheard[name] {
		units += n
	}
	return len(r.unheard[name]), units
}

// harmed counts the requests and the replies that have come to a harm.
func (r *relay) harmed(h harm) (requests, replies int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.counts[string(h)+" request"], r.counts[string(h)+" reply"]
}

// passed counts the requests of one operation that have reached the server, and those of all.
func (r *relay) passed(op byte) (of, all int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, n := range r.ops {
		all += n
	}
	return r.ops[op], all
}
