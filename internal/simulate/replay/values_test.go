package replay

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// pathLog gives each event two attributes: its key, and a long path that has its time.
type pathLog struct{ fakeLog }

func longPath(at int64, line int) string { return fmt.Sprintf("/%d/%0200d", at, line) }

func (l *pathLog) Attributes() Values {
	e := l.events[l.read-1]
	return Values{}.Append(e.Key).Append(longPath(e.UnixNano, l.read))
}

func TestAttributesStayWithTheirRequestsWithinTheBuffer(t *testing.T) {
	const limit, perBatch = 1 << 20, 250 * batchSize
	all := traffic(1, 20_000, 5)
	log := &pathLog{fakeLog{events: all}}
	m, n := newMerger([]Source{log}, int64(time.Hour)), 0
	m.limit = limit
	require.NoError(t, m.carry(2))
	require.NoError(t, m.each(t.Context(), func(batch []request) error {
		assert.Less(t, (log.read-n)*200, limit+2*perBatch, "the paths that have been read and not replayed")
		values := m.values
		for _, r := range batch {
			require.Equal(t, string(m.clients.key(r.client)), values.cut())
			require.Contains(t, values.cut(), fmt.Sprintf("/%d/", r.at))
		}
		n += len(batch)
		return nil
	}))
	assert.True(t, m.overflowed)
	assert.Equal(t, len(all), n)
}
