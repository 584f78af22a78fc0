package savefile_test

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/savefile"
)

// read does what a process does when it starts.
func read(t *testing.T, path string) (*savefile.File, *weir.Limiter) {
	t.Helper()
	f := &savefile.File{Path: path}
	limiter, err := f.Read(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, 24*time.Hour, 1)}, SweepInterval: -1})
	require.NoError(t, err)
	t.Cleanup(f.Unlock)
	return f, limiter
}

func TestAFileThatWasSavedSinceItWasReadIsNotOverwritten(t *testing.T) {
	path := filepath.Join(t.TempDir(), "state")
	for _, key := range []string{"there was no file", "there was one"} {
		old, counts := read(t, path)
		late, stale := read(t, path)
		require.True(t, counts.Allow(key))
		require.NoError(t, old.Save(counts))
		require.ErrorContains(t, late.Save(stale), "another process is using")
		old.Unlock()

		err := late.Save(stale)
		require.ErrorIs(t, err, savefile.ErrTaken)
		assert.ErrorContains(t, err, "since this one read it")
		_, saved := read(t, path)
		assert.False(t, saved.Allow(key))
	}
}

func TestARemovedLockFileIsTakenAgainAtTheNextSave(t *testing.T) {
	path := filepath.Join(t.TempDir(), "state")
	first, counts := read(t, path)
	require.NoError(t, first.Save(counts))
	if err := os.Remove(path + ".lock"); err != nil {
		t.Skip("this system does not let a locked file be removed:", err)
	}
	require.NoError(t, first.Save(counts))
	second, _ := read(t, path)
	assert.ErrorIs(t, second.Lock(), savefile.ErrTaken)
}

func TestALoopOfLinksIsAnError(t *testing.T) {
	f := savefile.File{Path: filepath.Join(t.TempDir(), "loop")}
	if err := os.Symlink("loop", f.Path); err != nil {
		t.Skip("this user cannot make links:", err)
	}
	assert.ErrorContains(t, f.Lock(), "more than 40 links")
}

func TestAnIdleLimiterIsSavedOnceUntilItIsUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, limiter := read(t, filepath.Join(t.TempDir(), "state"))
		stop := f.Keep(limiter, time.Minute, func(err error) { t.Error(err) })
		time.Sleep(90 * time.Second)
		require.NoError(t, os.Remove(f.Path))
		time.Sleep(time.Hour)
		assert.NoFileExists(t, f.Path)

		limiter.Allow("k")
		require.NoError(t, stop())
		_, saved := read(t, f.Path)
		assert.False(t, saved.Allow("k"))
	})
}
