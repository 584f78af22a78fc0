package replay

import (
	"crypto/sha256"
	"encoding/binary"
	"math/bits"

	"github.com/cespare/xxhash/v2"

	"github.com/weir/weir/internal/show"
)

// A fingerprint is a 128-bit sum over the keys and times of requests. Being a sum, it does
// not depend on their order, or on how they are shared among files.
type fingerprint struct{ high, low uint64 }

func (f *fingerprint) add(e Event) {
	high, low := bits.Mul64(xxhash.Sum64String(e.Key), uint64(e.UnixNano)<<1|1) // odd, so never 0
	f.merge(fingerprint{high, low})
}

func (f *fingerprint) merge(other fingerprint) {
	var carry uint64
	f.low, carry = bits.Add64(f.low, other.low, 0)
	f.high += other.high + carry
}

// Mask returns a secret with which to hide the report's keys. It is derived from every
// request, so it is the same for each replay of a log, and a reader of the report lacks it.
func (r *Report) Mask() *show.Mask {
	sum := binary.BigEndian.AppendUint64(nil, r.fingerprint.high)
	mask := show.Mask(sha256.Sum256(binary.BigEndian.AppendUint64(sum, r.fingerprint.low)))
	return &mask
}
