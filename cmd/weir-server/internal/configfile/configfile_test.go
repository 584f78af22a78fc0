package configfile_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/cmd/weir-server/internal/configfile"
)

func TestReadStopsAtItsLimit(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	_, err := configfile.Read(path, 5)
	require.ErrorIs(t, err, os.ErrNotExist)
	require.NoError(t, os.WriteFile(path, []byte("12345"), 0o600))
	data, err := configfile.Read(path, 5)
	require.NoError(t, err)
	require.Equal(t, "12345", string(data))
	_, err = configfile.Read(path, 4)
	require.ErrorContains(t, err, path+" has more than 4 bytes")
}

func TestAStampTellsEachKindOfChange(t *testing.T) {
	path, then := filepath.Join(t.TempDir(), "file"), time.Unix(1e9, 0)
	write := func(path, text string, modified time.Time) {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		require.NoError(t, os.Chtimes(path, modified, modified))
	}
	for i, change := range []func(){
		func() { write(path, "a", then.Add(time.Second)) },
		func() { write(path, "b", then) },
		func() { write(path, "bb", then) },
		func() { write(path+".new", "cc", then); require.NoError(t, os.Rename(path+".new", path)) },
		func() { require.NoError(t, os.Chmod(path, 0o400)) },
		func() { require.NoError(t, os.Remove(path)) },
	} {
		before := configfile.StampOf([]string{path})
		require.True(t, before.Equal(configfile.StampOf([]string{path})), "before change %d", i)
		change()
		require.False(t, before.Equal(configfile.StampOf([]string{path})), "after change %d", i)
	}
}
