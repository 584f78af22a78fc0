package replay

import (
	"bytes"
	"cmp"
	"container/heap"
	"context"
	"fmt"
	"math"
	"slices"
)

// maxBuffer bounds the packed requests that wait for their turn.
const maxBuffer = 64 << 20

// A run is a sorted batch that waits for its turn.
type run struct {
	cursor
	// rank breaks ties in time: by feed, in the top 24 bits, then by batch.
	rank   uint64
	values Values // of head and the rest
	size   int
}

func (r *run) before(o *run) bool {
	return r.head.at < o.head.at || r.head.at == o.head.at && r.rank < o.rank
}

// runs is a heap, earliest first.
type runs []*run

func (h runs) Len() int           { return len(h) }
func (h runs) Less(i, j int) bool { return h[i].before(h[j]) }
func (h runs) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *runs) Push(r any)        { *h = append(*h, r.(*run)) }

func (h *runs) Pop() any {
	last := len(*h) - 1
	r := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return r
}

// A merger puts the requests of several feeds in time order. It reads from the
// feed that is furthest behind, and lets out what trails that by the horizon.
type merger struct {
	feeds   []*feed
	clients *clients
	horizon int64
	limit   int // on held

	waiting    runs
	held       int   // the bytes of waiting
	replayed   int64 // the time of the last request let out
	overflowed bool  // limit, not horizon, has let a request out
	out        []request

	width  int    // how many attributes a request has
	values Values // those of out
}

// newMerger orders sources by name, so that ties between them fall the same
// way whatever order they are given in.
func newMerger(sources []Source, horizon int64) *merger {
	m := &merger{clients: newClients(), horizon: horizon, limit: maxBuffer, replayed: math.MinInt64}
	for _, s := range sources {
		m.feeds = append(m.feeds, &feed{source: s, mark: minTime})
	}
	slices.SortStableFunc(m.feeds, func(a, b *feed) int {
		return cmp.Compare(a.source.Summary().Name, b.source.Summary().Name)
	})
	return m
}

// carry makes each request's n attributes come out with it, in m.values.
func (m *merger) carry(n int) error {
	m.width = n
	for _, f := range m.feeds {
		if f.attributes, _ = f.source.(AttributeSource); f.attributes == nil {
			return fmt.Errorf("%s has no attributes for a policy; give a log", f.source.Summary().Name)
		}
	}
	return nil
}

// each hands every request that is not late to visit, in batches that are valid
// for the call.
func (m *merger) each(ctx context.Context, visit func([]request) error) (err error) {
	var (
		batch  []request
		spare  = make([]request, batchSize)
		packed []byte
		lines  lineValues
	)
	for n := uint64(0); ; n++ {
		i := m.hindmost()
		if i < 0 {
			return m.release(ctx, math.MaxInt64, visit)
		}
		if err = m.release(ctx, m.feeds[i].mark-m.horizon, visit); err != nil {
			return err
		}
		if batch, err = m.feeds[i].read(batch, spare, m.clients, &lines, m.replayed); err != nil {
			return err
		}
		packed = pack(packed[:0], batch)
		values := lines.take(batch)
		if r := (&run{cursor{rest: bytes.Clone(packed)}, uint64(i)<<40 | n, values, len(packed) + len(values)}); r.next() {
			heap.Push(&m.waiting, r)
			m.held += r.size
		}
	}
}

// hindmost returns the unfinished feed with the earliest mark, or -1.
func (m *merger) hindmost() int {
	best := -1
	for i, f := range m.feeds {
		if !f.done && (best < 0 || f.mark < m.feeds[best].mark) {
			best = i
		}
	}
	return best
}

// release lets out the requests before a time, and more if too many are held.
func (m *merger) release(ctx context.Context, before int64, visit func([]request) error) error {
	for ctx.Err() == nil {
		m.fill(before)
		if len(m.out) == 0 {
			break
		}
		m.replayed = m.out[len(m.out)-1].at
		if err := visit(m.out); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// fill moves up to a batch of the requests that are due to m.out. While one
// run stays ahead of the others, as in a sorted log, the heap is left alone.
func (m *merger) fill(before int64) {
	m.out, m.values = m.out[:0], m.values[:0]
	for len(m.waiting) > 0 && len(m.out) < batchSize {
		h := m.waiting
		r := h[0]
		if r.head.at >= before {
			if m.held <= m.limit {
				return
			}
			m.overflowed = true
		}
		m.out = append(m.out, r.head)
		if m.width > 0 {
			m.values.move(&r.values, m.width)
		}
		switch {
		case !r.next():
			heap.Pop(&m.waiting)
			m.held -= r.size
		case len(h) > 1 && h[1].before(r) || len(h) > 2 && h[2].before(r):
			heap.Fix(&m.waiting, 0)
		}
	}
}
