package statefile_test

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/statefile"
)

var config = weir.Config{Rules: []weir.Rule{weir.SlidingLog(2, 24*time.Hour)}}

func ExampleOpen() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	config := weir.Config{Rules: []weir.Rule{weir.SlidingLog(2, 24*time.Hour)}}
	for range 3 { // runs of the program
		limiter, closeFile, err := statefile.Open(filepath.Join(dir, "limiter"), config, statefile.Options{})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(limiter.Allow("alice"))
		if err := closeFile(); err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// true
	// true
	// false
}

func TestItSavesAtEachIntervalAndReportsAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		path, failures := filepath.Join(dir, "limiter"), make(chan error, 1)
		limiter, closeFile, err := statefile.Open(path, config, statefile.Options{OnError: func(err error) { failures <- err }})
		require.NoError(t, err)
		remaining := func() int64 {
			file, err := os.Open(path)
			require.NoError(t, err)
			defer file.Close()
			saved, err := weir.Restore(config, file)
			require.NoError(t, err)
			defer saved.Close()
			return saved.Peek("k", 0).Remaining
		}
		limiter.Allow("k")
		assert.EqualValues(t, 2, remaining())
		time.Sleep(11 * time.Second)
		assert.EqualValues(t, 1, remaining())

		require.NoError(t, os.RemoveAll(dir))
		assert.ErrorContains(t, <-failures, "cannot save the counts in")
		assert.ErrorIs(t, closeFile(), os.ErrNotExist)
		assert.ErrorIs(t, closeFile(), os.ErrNotExist)
	})
}

func TestAFileThatCannotBeUsedIsAnErrorAndIsLeftAlone(t *testing.T) {
	dir := t.TempDir()
	open := func(name string, o statefile.Options) error {
		_, closeFile, err := statefile.Open(filepath.Join(dir, name), config, o)
		if err == nil {
			t.Cleanup(func() { assert.NoError(t, closeFile()) })
		}
		return err
	}
	require.NoError(t, open("taken", statefile.Options{}))
	assert.ErrorIs(t, open("taken", statefile.Options{}), statefile.ErrTaken)
	assert.ErrorIs(t, open("missing/file", statefile.Options{}), os.ErrNotExist)
	assert.ErrorContains(t, open("new", statefile.Options{Interval: -1}), "use at least 1ms")
	assert.NoFileExists(t, filepath.Join(dir, "new"))

	require.NoError(t, os.WriteFile(filepath.Join(dir, "notes"), []byte("not a snapshot"), 0o600))
	assert.ErrorContains(t, open("notes", statefile.Options{}), "was left as it is")
	text, err := os.ReadFile(filepath.Join(dir, "notes"))
	require.NoError(t, err)
	assert.Equal(t, "not a snapshot", string(text))
}
