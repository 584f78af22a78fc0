package policy

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir"
)

// maxReceiptText bounds the keys and limits' names in a receipt, and so the size of a ticket.
const maxReceiptText = 24 << 10

// A receipt is what a sealed ticket holds: what one request was charged.
type receipt struct {
	id      ticketID
	outage  uint64 // of the replica in the id, if a fallback admitted the request; see ledger
	expires time.Time
	plan    string
	// isInOutage says that the outage is this replica's, and has not ended. It is in no ticket.
	isInOutage bool

	claims    []weir.Claim
	each      []weir.Decision
	costNames []string // for each claim, as its limit then had it
	// dropped has the names and costs' names of the limits that a reload has since dropped.
	dropped []string
}

var receipts = sync.Pool{New: func() any { return new(receipt) }}

func newReceipt() *receipt { return receipts.Get().(*receipt) }

// free makes r ready for another use. It keeps no key or backend.
func (r *receipt) free() {
	clear(r.claims[:cap(r.claims)])
	clear(r.each[:cap(r.each)])
	clear(r.costNames[:cap(r.costNames)])
	r.reset()
	receipts.Put(r)
}

func (r *receipt) reset() {
	*r = receipt{claims: r.claims[:0], each: r.each[:0], costNames: r.costNames[:0]}
}

// A ticketID stands for one request, through all the renewals of its ticket.
type ticketID struct {
	issuer [saltSize]byte
	number uint64
}

func (id ticketID) key() string {
	return string(binary.BigEndian.AppendUint64(id.issuer[:], id.number))
}

func (r *receipt) textSize() (size int) {
	for _, c := range r.claims {
		size += len(c.Key) + len(limitOf(c).name)
	}
	return size
}

// The flags of a claim in a receipt's bytes.
const (
	flagConcurrent = 1 << iota
	flagFallback
)

// appendTo appends r's bytes. They have only the claims that were charged.
func (r *receipt) appendTo(b []byte) []byte {
	b = append(b, r.id.issuer[:]...)
	b = appendText(appendNumbers(b, int64(r.id.number), int64(r.outage), r.expires.Unix(), int64(len(r.dropped))), r.plan)
	for _, name := range r.dropped {
		b = appendText(b, name)
	}
	for i, c := range r.claims {
		d, flags := &r.each[i], int64(0)
		if d.Reason != weir.ReasonNone || d.Limit == 0 { // shadow mode let it through uncharged
			continue
		}
		if d.Concurrent {
			flags |= flagConcurrent
		}
		if d.Fallback {
			flags |= flagFallback
		}
		b = appendText(appendText(appendText(appendText(b, limitOf(c).name), r.costNames[i]), c.Key), d.Rule)
		b = appendNumbers(b, c.N, flags, d.UnixNano, int64(d.Spread), int64(d.RuleIndex), d.Limit, d.Remaining, d.Level, int64(d.ResetAfter))
	}
	return b
}

func appendNumbers(b []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		b = binary.AppendVarint(b, n)
	}
	return b
}

func appendText(b []byte, s string) []byte { return append(appendNumbers(b, int64(len(s))), s...) }

// A receiptReader has the rest of a receipt's bytes. They have been authenticated, so they are well formed.
type receiptReader string

func (b *receiptReader) next(n int64) string {
	first := (*b)[:n]
	*b = (*b)[n:]
	return string(first)
}

func (b *receiptReader) number() int64 {
	n, size := binary.Varint([]byte((*b)[:min(len(*b), binary.MaxVarintLen64)]))
	*b = (*b)[size:]
	return n
}

func (b *receiptReader) text() string { return b.next(b.number()) }

// readReceipt is the reverse of appendTo. It leaves out the claims whose rules a reload has dropped.
func (p *Policy) readReceipt(r *receipt, data string) error {
	for {
		t := p.table.Load()
		if err := t.readReceipt(r, receiptReader(data)); !p.isOutdated(t, err) {
			return err
		}
	}
}

func (t *table) readReceipt(r *receipt, b receiptReader) error {
	r.reset()
	copy(r.id.issuer[:], b.next(saltSize))
	r.id.number, r.outage, r.expires = uint64(b.number()), uint64(b.number()), time.Unix(b.number(), 0)
	r.dropped, r.plan = make([]string, b.number()), b.text()
	for i := range r.dropped {
		r.dropped[i] = b.text()
	}
	for len(b) > 0 {
		name, costName, key, rule, n, flags := b.text(), b.text(), b.text(), b.text(), b.number(), b.number()
		d := weir.Decision{
			Allowed: true, Rule: rule, Concurrent: flags&flagConcurrent != 0, Fallback: flags&flagFallback != 0,
			UnixNano: b.number(), Spread: uint8(b.number()), RuleIndex: uint8(b.number()),
			Limit: b.number(), Remaining: b.number(), Level: b.number(), ResetAfter: time.Duration(b.number()),
		}
		l, i := t.byName[name], -1
		if l != nil {
			i = slices.IndexFunc(l.parts, func(p *part) bool { return p.concurrent == d.Concurrent })
		}
		if i < 0 {
			r.dropped = append(r.dropped, name, cmp.Or(costName, name))
			continue
		}
		own, err := t.tierOf(l, key, t.plans[r.plan])
		if err != nil {
			return err
		}
		r.claims = append(r.claims, weir.Claim{Backend: own.backends[i], Key: key, N: n})
		r.each, r.costNames = append(r.each, d), append(r.costNames, costName)
	}
	return nil
}

// setCosts turns r's claims into the corrections that end its request at these costs.
func (r *receipt) setCosts(costs map[string]int64, t *table) error {
	for name, cost := range costs {
		if cost < 0 {
			return fmt.Errorf("%w: the cost of %.100q is %d; give all that the request should cost, not the difference", ErrAttributes, name, cost)
		}
		if isOwn := name != "" && slices.Contains(r.costNames, name) || slices.Contains(r.dropped, name); !isOwn && t.checkSettled(name) != nil {
			return fmt.Errorf("%w: there is nothing to settle as %.100q; give the name of a limit, or of an attribute that is a cost", ErrAttributes, name)
		}
	}
	for i := range r.claims {
		c := &r.claims[i]
		cost, given := costs[limitOf(*c).name]
		if !given {
			cost, given = costs[r.costNames[i]]
		}
		switch {
		case r.each[i].Concurrent:
			c.N = -c.N
		case given:
			c.N = cost - c.N
		default:
			c.N = 0
		}
	}
	return nil
}
