package bench

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// year is every workload's period. It is so long that no window ends, no spent
// key earns a token and no key goes idle during a run.
const year = 365 * 24 * time.Hour

// plenty is more calls than a run makes. Shared out among the keys, it lets
// every call pass.
const plenty = 2_000_000_000

// A workload is a set of known keys, called in a fixed shuffled order.
type workload struct {
	name string
	quota
	// denied spends every key before timing. Then no timed call may pass;
	// otherwise all must.
	denied bool
}

var workloads = []workload{
	{name: "one-key", quota: ample(1)},
	{name: "1k-allowed", quota: ample(1000)},
	{name: "1k-denied", quota: quota{keys: 1000, limit: 10, period: year}, denied: true},
	{name: "1M", quota: ample(1_000_000)},
}

func ample(keys int) quota { return quota{keys: keys, limit: plenty / keys, period: year} }

// ipv4Keys returns n distinct addresses, always the same. They lie side by side
// in memory, so that reading them in order costs a benchmark next to nothing.
func ipv4Keys(n int) []string {
	var text []byte
	for i := range uint32(n) {
		var ip [4]byte
		binary.BigEndian.PutUint32(ip[:], (i+1)*2654435761) // odd, so no two collide
		text = append(netip.AddrFrom4(ip).AppendTo(text), ' ')
	}
	return strings.Fields(string(text))
}

// shuffled returns keys in another order, always the same.
func shuffled(keys []string) []string {
	keys = slices.Clone(keys)
	rand.New(rand.NewPCG(1, 2)).Shuffle(len(keys), func(i, j int) { keys[i], keys[j] = keys[j], keys[i] })
	return keys
}
