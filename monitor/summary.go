package monitor

const summarySize = 128

// A summary is a Misra-Gries count of the most frequent keys in a stream. A
// key's true count is at least its count here, 0 if it is absent, and at most
// slack more. Each unit of slack discards summarySize+1 occurrences, so slack is
// at most total/(summarySize+1). Summaries merge by adding counts and slacks.
type summary struct {
	total, slack int64
	hashes       [summarySize]uint64
	counts       [summarySize]int64 // 0 marks a free slot
	keys         [summarySize]storedKey
}

// A storedKey has one byte more than is shown, to tell that the key was longer.
type storedKey struct {
	size  uint8
	bytes [maxText + 1]byte
}

func (k *storedKey) String() string { return string(k.bytes[:k.size]) }

func (s *summary) add(hash uint64, key string) {
	s.total++
	for i := range s.hashes {
		if s.hashes[i] == hash && s.counts[i] > 0 {
			s.counts[i]++
			return
		}
	}
	for i := range s.counts {
		if s.counts[i] == 0 {
			s.hashes[i], s.counts[i] = hash, 1
			s.keys[i].size = uint8(copy(s.keys[i].bytes[:], key))
			return
		}
	}
	s.slack++
	for i := range s.counts {
		s.counts[i]--
	}
}

func (s *summary) clear() {
	s.total, s.slack = 0, 0
	clear(s.counts[:])
}
