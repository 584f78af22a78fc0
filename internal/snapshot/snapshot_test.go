package snapshot

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"runtime"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

func sample() Section {
	s := Section{At: -5, Planned: true, Rates: []Rate{{1, 2, 3, 4}}, Blocks: []int64{1 << 62}}
	s.Add(1<<63, Refused)
	s.Add(7, Blocked)
	s.Columns = []Column{{Name: "n", Algorithm: "calendar", Zone: "z", Limit: 1, Period: 300, Burst: 2, Start: -1, End: 9, Usage: []byte{1, 2}}}
	return s
}

func written(t *testing.T, sections ...Section) []byte {
	var b bytes.Buffer
	w := NewWriter(&b, [32]byte{31: 1})
	for i := range sections {
		require.NoError(t, w.Write(&sections[i]))
	}
	require.NoError(t, w.Close())
	return b.Bytes()
}

func readError(b []byte) error {
	_, err := Read(bytes.NewReader(b))
	return err
}

func TestReadGivesWhatWasWritten(t *testing.T) {
	large := sample()
	large.Columns[0].Usage = bytes.Repeat([]byte{1, 2, 3}, 100_000)
	got, err := Read(iotest.DataErrReader(iotest.OneByteReader(bytes.NewReader(written(t, sample(), large)))))
	require.NoError(t, err)
	require.Equal(t, &Snapshot{[32]byte{31: 1}, []Section{sample(), large}}, got)
}

func TestErrorsSayWhatIsWrong(t *testing.T) {
	good := written(t, sample(), sample())
	for i := range good {
		require.ErrorContains(t, readError(good[:i]), "cut short", "at %d", i)
		for bit := range 8 {
			bad, want := slices.Clone(good), "damaged"
			if bad[i] ^= 1 << bit; i < len(magic) {
				want = "not a snapshot"
			} else if i < len(magic)+4 && bad[i] != 0 {
				want = "later version"
			}
			require.ErrorContains(t, readError(bad), want, "byte %d, bit %d", i, bit)
		}
	}
	require.ErrorContains(t, readError([]byte("{}")), `not a snapshot: it begins with "{}"`)
	require.ErrorContains(t, readError(slices.Concat(good, good)), "more follows its end")

	const end = 24 // the length of an empty frame
	first, second := len(written(t))-end, len(written(t, sample()))-end
	require.ErrorContains(t, readError(slices.Concat(good[:first], good[second:])), "damaged", "a section is missing")

	broken := errors.New("broken")
	for _, n := range []int{0, 70, len(good)} {
		_, err := Read(io.MultiReader(bytes.NewReader(good[:n]), iotest.ErrReader(broken)))
		require.ErrorIs(t, err, broken)
	}
}

func TestMalformedSectionsAreRefused(t *testing.T) {
	for name, spoil := range map[string]func(*Section){
		"no keys":        func(s *Section) { s.Tags, s.Marks, s.Blocks = nil, nil, nil },
		"no rules":       func(s *Section) { s.Columns = nil },
		"too many rules": func(s *Section) { s.Columns = slices.Repeat(s.Columns, MaxRules+1) },
		"a tag of 0":     func(s *Section) { s.Add(0, 0) },
		"unknown mark":   func(s *Section) { s.Add(3, 4) },
		"missing block":  func(s *Section) { s.Blocks = nil },
		"negative limit": func(s *Section) { s.Columns[0].Limit = -1 },
		"too many keys": func(s *Section) {
			for s.Len() <= MaxKeys {
				s.Add(3, 0)
			}
		},
	} {
		s := sample()
		spoil(&s)
		require.ErrorContains(t, readError(written(t, s)), "is malformed", name)
	}
}

func TestAFalseLengthTakesNoMemory(t *testing.T) {
	for _, size := range []uint64{1 << 30, 1 << 40, 1<<64 - 1} {
		w := NewWriter(nil, [32]byte{})
		w.pending = binary.LittleEndian.AppendUint64(w.pending, size)
		w.checksum()
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		err := readError(append(w.pending, make([]byte, 1000)...))
		runtime.ReadMemStats(&after)
		require.ErrorContains(t, err, "cut short")
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20))
	}
}

func TestLevelsOfAnyRate(t *testing.T) {
	for _, rate := range []int{0, 127, 128, 50_000} {
		usage := AppendLevel(nil, 1<<61, rate)
		d := NewDecoder(usage)
		level, got := d.Level(rate + 1)
		require.True(t, d.Done())
		require.Equal(t, []int64{1 << 61, int64(rate)}, []int64{level, int64(got)})

		for _, d := range []*Decoder{NewDecoder(AppendLevel(nil, 1, rate+1)), NewDecoder(AppendLevel(nil, -1, rate)), NewDecoder(usage[:8])} {
			d.Level(rate + 1)
			require.False(t, d.Done())
		}
	}
}
