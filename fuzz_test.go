package weir_test

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/refmodel"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

// FuzzOperations reads its input as a choice of rules and a sequence of every
// operation, and checks each answer against the reference model.
func FuzzOperations(f *testing.F) {
	for seed := range byte(8) {
		input := make([]byte, 300)
		_, _ = rand.NewChaCha8([32]byte{seed}).Read(input) // never fails
		f.Add(input)
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		input = input[:min(len(input), 600)]
		pick := func(n int) (choice int) {
			if len(input) > 0 {
				choice, input = int(input[0])%n, input[1:]
			}
			return choice
		}
		refmodel.Run(t, pick, func() bool { return len(input) > 0 })
	})
}

// Only this package can see that the model's trials take a limiter to a new base.
func TestTheModelsTrialsOutliveABase(t *testing.T) {
	for seed, rebased := 0, false; !rebased; seed++ {
		require.Less(t, seed, 25, "no trial took a new base")
		refmodel.WatchLeaps(t, seed, func(l *weir.Limiter, leap func()) {
			base := l.Base()
			leap()
			rebased = rebased || l.Base() != base
		})
	}
}

// FuzzRestore gives Restore its input, and then that input with true checksums. Each
// must be refused, or give a limiter that works and whose own snapshot opens.
func FuzzRestore(f *testing.F) {
	keys := []string{"a", "b", "c"}
	all := append(testrig.EveryAlgorithm(5, time.Minute), weir.Calendar(5, weir.Day, nil))
	config := func(choice uint8) weir.Config {
		c := weir.Config{Rules: all, MaxKeys: 2 + int(choice>>3&1)*8, SweepInterval: -1, Clock: weirtest.NewClock(time.Unix(2e9, 0))}
		if i := int(choice & 7); i < len(all) {
			c.Rules = all[i : i+1]
		}
		return c
	}
	for choice := range uint8(32) {
		l, err := weir.New(config(choice | 8))
		if err == nil && choice >= 16 {
			rules := l.Rules()
			rules[0].Limit = 70
			l, err = l.WithRules(rules...)
		}
		require.NoError(f, err)
		for i, key := range keys {
			l.Settle(key, l.Take(key, 2), int64(2*i))
			l.Allow(key)
		}
		require.NoError(f, l.Block("a", time.Hour))
		var b bytes.Buffer
		require.NoError(f, l.Save(&b))
		require.Equal(f, b.Bytes(), withTrueChecksums(b.Bytes()))
		f.Add(b.Bytes(), choice)
	}
	f.Fuzz(func(t *testing.T, input []byte, choice uint8) {
		for _, input := range [][]byte{input, withTrueChecksums(input)} {
			c := config(choice)
			l, err := weir.Restore(c, bytes.NewReader(input))
			if err != nil {
				require.Nil(t, l)
				require.Regexp(t, "cut short|damaged|not a snapshot|later version", err.Error())
				continue
			}
			for range 3 {
				require.LessOrEqual(t, l.Len(), c.MaxKeys)
				var b bytes.Buffer
				require.NoError(t, l.Save(&b))
				again, err := weir.Restore(c, &b)
				require.NoError(t, err)
				for _, key := range keys {
					require.Equal(t, l.Peek(key, 1).Allowed, again.Peek(key, 1).Allowed)
				}
				for _, key := range keys {
					d := l.Take(key, 1)
					require.Equal(t, d.Allowed, d.RetryAfter == 0)
					require.True(t, d.RetryAfter >= 0 && d.ResetAfter >= 0 && d.Remaining <= d.Limit, "%+v", d)
				}
				c.Clock.(*weirtest.Clock).Advance(40 * time.Second)
				l.Sweep()
			}
		}
	})
}

// withTrueChecksums returns a copy of a snapshot in which those of whole frames are right.
func withTrueChecksums(input []byte) []byte {
	const header = 12
	b, digest := bytes.Clone(input), xxhash.New()
	rest := b
	repair := func(n uint64) bool {
		if n > uint64(len(rest)) || len(rest)-int(n) < 8 {
			return false
		}
		_, _ = digest.Write(rest[:n]) // never fails
		binary.LittleEndian.PutUint64(rest[n:], digest.Sum64())
		rest = rest[n+8:]
		return true
	}
	for skip := uint64(header); uint64(len(rest)) >= skip+8; skip = 0 {
		if size := binary.LittleEndian.Uint64(rest[skip:]); !repair(skip+8) || !repair(size) {
			break
		}
	}
	return b
}
