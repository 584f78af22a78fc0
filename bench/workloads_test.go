package bench

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// year is every workload's period. It is so long that no window ends, no spent
// key earns a token and no evenly used key goes idle during a run.
const year = 365 * 24 * time.Hour

// plenty is more calls than a run makes. Shared out among the keys, it lets
// every call pass.
const plenty = 2_000_000_000

// A workload is a set of known keys, called in a fixed order.
type workload struct {
	name string
	quota
	// denied spends every key before timing. Then no timed call may pass;
	// otherwise all must.
	denied bool
	// text makes the keys; nil means ipv4Keys.
	text func(n int) []string
	// order makes the sequence of calls; nil means each key in turn.
	order func(keys []string) []string
}

var (
	thousand   = workload{name: "1k-allowed", quota: ample(1000)}
	million    = workload{name: "1M", quota: ample(1_000_000)}
	tenMillion = workload{name: "10M", quota: ample(10_000_000)}

	workloads = []workload{
		{name: "one-key", quota: ample(1)},
		thousand,
		{name: "1k-denied", quota: quota{keys: 1000, limit: 10, period: year}, denied: true},
		{name: "1k-36-byte", quota: ample(1000), text: uuidKeys},
		{name: "1k-200-byte", quota: ample(1000), text: urlKeys},
		// The hottest key gets a tenth of the calls, so the limit is high. The
		// coldest then go idle within seconds, and weir may have to add them again.
		{name: "100k-zipf", quota: quota{keys: 100_000, limit: plenty / 100, period: year}, order: zipfOrder},
		million,
		tenMillion,
	}
)

// generate returns the workload's keys, and the sequence of calls on them.
func (w workload) generate() (keys, calls []string) {
	if w.text == nil {
		w.text = ipv4Keys
	}
	keys = w.text(w.keys)
	if w.order == nil {
		return keys, keys
	}
	return keys, w.order(keys)
}

func ample(keys int) quota { return quota{keys: keys, limit: plenty / keys, period: year} }

// ipv4Keys returns n distinct addresses, always the same. They lie side by side
// in memory, so that reading them in order costs a benchmark next to nothing.
func ipv4Keys(n int) []string {
	var text []byte
	for i := range uint32(n) {
		text = append(ipv4(i).AppendTo(text), ' ')
	}
	return strings.Fields(string(text))
}

func ipv4(i uint32) netip.Addr {
	var ip [4]byte
	binary.BigEndian.PutUint32(ip[:], (i+1)*2654435761) // odd, so no two collide
	return netip.AddrFrom4(ip)
}

// uuidKeys returns n distinct keys of 36 bytes.
func uuidKeys(n int) []string {
	r := rand.New(rand.NewPCG(3, 4))
	var text []byte
	for i := range uint32(n) {
		text = fmt.Appendf(text, "%08x-%04x-%04x-%04x-%012x ",
			(i+1)*2654435761, r.Uint64()>>48, r.Uint64()>>48, r.Uint64()>>48, r.Uint64()>>16)
	}
	return strings.Fields(string(text))
}

// urlKeys returns n distinct keys of 200 bytes.
func urlKeys(n int) []string {
	var text []byte
	for _, id := range uuidKeys(n) {
		text = fmt.Appendf(text, "/v1/tenants/%s/%s ", id, strings.Repeat("x", 151))
	}
	return strings.Fields(string(text))
}

// zipfOrder returns 2^20 draws from keys, the kth with a chance in proportion
// to 1/k^1.01.
func zipfOrder(keys []string) []string {
	zipf := rand.NewZipf(rand.New(rand.NewPCG(5, 6)), 1.01, 1, uint64(len(keys)-1))
	calls := make([]string, 1<<20)
	for i := range calls {
		calls[i] = keys[zipf.Uint64()]
	}
	return calls
}

// shuffled returns keys in another order, always the same.
func shuffled(keys []string) []string {
	keys = slices.Clone(keys)
	rand.New(rand.NewPCG(1, 2)).Shuffle(len(keys), func(i, j int) { keys[i], keys[j] = keys[j], keys[i] })
	return keys
}
