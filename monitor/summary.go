package monitor

import "bytes"

const summarySize = 128

// A summary is a Misra-Gries count of the most frequent keys in a stream. A
// key's true count is at least its count here, 0 if it is absent, and at most
// slack more. Each unit of slack discards summarySize+1 occurrences, so slack is
// at most total/(summarySize+1). Summaries merge by adding counts and slacks.
type summary struct {
	total, slack int64
	tags         [summarySize]byte // one byte of each hash, for a fast search; 0 marks a free slot
	hashes       [summarySize]uint64
	counts       [summarySize]int64
	keys         [summarySize]storedKey
}

// A storedKey holds the start of a key. It keeps one byte more than is displayed,
// so that display can tell whether the key was cut.
type storedKey struct {
	size  uint8
	bytes [maxText + 1]byte
}

func (k *storedKey) String() string { return string(k.bytes[:k.size]) }

func (s *summary) add(hash uint64, key string) {
	s.total++
	tag := max(byte(hash), 1)
	for at := 0; ; at++ {
		skip := bytes.IndexByte(s.tags[at:], tag)
		if skip < 0 {
			break
		}
		if at += skip; s.hashes[at] == hash {
			s.counts[at]++
			return
		}
	}
	if at := bytes.IndexByte(s.tags[:], 0); at >= 0 {
		s.tags[at], s.hashes[at], s.counts[at] = tag, hash, 1
		s.keys[at].size = uint8(copy(s.keys[at].bytes[:], key))
		return
	}
	s.slack++
	for i := range s.counts {
		if s.counts[i]--; s.counts[i] == 0 {
			s.tags[i] = 0
		}
	}
}

func (s *summary) clear() {
	s.total, s.slack = 0, 0
	clear(s.tags[:])
	clear(s.counts[:])
}
