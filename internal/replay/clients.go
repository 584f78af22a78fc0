package replay

import "fmt"

// The bounds on distinct keys.
const (
	maxClients  = 1 << 24
	maxKeyBytes = 1 << 30
)

// clients numbers keys in the order in which they are first read.
type clients struct {
	numbers map[string]uint32
	keys    []string
	bytes   int
}

func (c *clients) number(key []byte) (uint32, error) {
	if n, ok := c.numbers[string(key)]; ok {
		return n, nil
	}
	if c.bytes += len(key); len(c.keys) == maxClients || c.bytes > maxKeyBytes {
		return 0, fmt.Errorf("more than %d clients or %d MiB of keys; choose a coarser --key, or fewer logs", maxClients, maxKeyBytes>>20)
	}
	n, s := uint32(len(c.keys)), string(key)
	c.numbers[s] = n
	c.keys = append(c.keys, s)
	return n, nil
}

// extend pads a count for each client with zeros, to n clients.
func extend(counts []int64, n int) []int64 {
	return append(counts, make([]int64, n-len(counts))...)
}
