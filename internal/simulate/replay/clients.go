package replay

import (
	"fmt"
	"hash/maphash"
)

// The bounds on distinct keys.
const (
	numberBits = 24
	// MaxClients is the most that Config.MaxClients can be.
	MaxClients  = 1 << numberBits
	maxKeyBytes = 1 << 30
)

// clients numbers keys in the order in which they are first read. A replay
// waits mostly on the cache, and this table is a fraction of a map's size.
type clients struct {
	seed maphash.Seed
	// slots is probed linearly, and is at most half full. A slot is 0, or a
	// client's number below 8 bits of its hash, of which the lowest is set.
	slots  []uint32
	text   []byte   // the keys, end to end
	starts []uint32 // where each begins in text, and where the last ends
	room   int      // how much more text may take
	limit  int      // on their number
}

func newClients() *clients {
	return &clients{seed: maphash.MakeSeed(), slots: make([]uint32, 16), starts: []uint32{0}, room: maxKeyBytes, limit: MaxClients}
}

func (c *clients) len() int { return len(c.starts) - 1 }

func (c *clients) key(n uint32) []byte { return c.text[c.starts[n]:c.starts[n+1]] }

func (c *clients) number(key string) (uint32, error) {
	slot, tag := c.find(key)
	if *slot != 0 {
		return *slot % MaxClients, nil
	}
	if c.room -= len(key); c.len() == c.limit || c.room < 0 {
		return 0, fmt.Errorf("more than %d clients (--max-clients) or %d MiB of keys; choose a coarser --key, or fewer logs", c.limit, maxKeyBytes>>20)
	}
	n := uint32(c.len())
	*slot = tag | n
	c.text = append(c.text, key...)
	c.starts = append(c.starts, uint32(len(c.text)))
	if 2*c.len() > len(c.slots) {
		c.slots = make([]uint32, 2*len(c.slots))
		for i := range n + 1 {
			slot, tag := c.find(string(c.key(i)))
			*slot = tag | i
		}
	}
	return n, nil
}

// find returns key's slot, or the empty one that it would take.
func (c *clients) find(key string) (slot *uint32, tag uint32) {
	hash := maphash.String(c.seed, key)
	tag = uint32(hash>>56|1) << numberBits
	for mask := uint64(len(c.slots) - 1); ; hash++ {
		slot = &c.slots[hash&mask]
		if n := *slot ^ tag; *slot == 0 || n < MaxClients && string(c.key(n)) == key {
			return slot, tag
		}
	}
}

// extend pads a count for each client with zeros, to n clients.
func extend(counts []int64, n int) []int64 {
	return append(counts, make([]int64, n-len(counts))...)
}
