package replay

import "encoding/binary"

// A request is an event whose key has been replaced by a number.
type request struct {
	at, cost int64
	client   uint32
	line     uint32 // finds its attributes until its batch is sorted; not packed
}

// pack encodes requests, which are in time order, in about four bytes each:
// the time since the one before, the client, and the cost unless it is 1.
func pack(b []byte, requests []request) []byte {
	var at int64
	for _, r := range requests {
		b = binary.AppendUvarint(b, uint64(r.at-at))
		at = r.at
		if r.cost == 1 {
			b = binary.AppendUvarint(b, uint64(r.client)<<1)
		} else {
			b = binary.AppendUvarint(b, uint64(r.client)<<1|1)
			b = binary.AppendUvarint(b, uint64(r.cost))
		}
	}
	return b
}

// A cursor reads what one call of pack wrote.
type cursor struct {
	head request
	rest []byte
}

// next moves head on, and reports whether there was a request to move to.
func (c *cursor) next() bool {
	if len(c.rest) == 0 {
		return false
	}
	c.head.at += int64(c.uvarint())
	word := c.uvarint()
	c.head.client, c.head.cost = uint32(word>>1), 1
	if word&1 != 0 {
		c.head.cost = int64(c.uvarint())
	}
	return true
}

func (c *cursor) uvarint() uint64 {
	v, n := binary.Uvarint(c.rest)
	c.rest = c.rest[n:]
	return v
}
