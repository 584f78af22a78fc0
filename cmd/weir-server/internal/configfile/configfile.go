// Package configfile reads the server's files, and tells when they have changed.
package configfile

import (
	"fmt"
	"io"
	"os"
	"slices"
)

// Read returns a file's bytes, or an error if there are more than most.
func Read(path string, most int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, int64(most)+1))
	if err == nil && len(data) > most {
		return nil, fmt.Errorf("%s has more than %d bytes; check that it is the right file", path, most)
	}
	return data, err
}

// A Stamp tells one version of some files from another. It follows links, so it sees a ConfigMap's change.
type Stamp []os.FileInfo // nil for a file that is missing

// StampOf returns the stamp of the files as they are now.
func StampOf(paths []string) Stamp {
	stamp := make(Stamp, len(paths))
	for i, path := range paths {
		stamp[i], _ = os.Stat(path) // reading it will tell why
	}
	return stamp
}

// Equal reports whether s and other are of the same versions.
func (s Stamp) Equal(other Stamp) bool {
	return slices.EqualFunc(s, other, func(a, b os.FileInfo) bool {
		if a == nil || b == nil {
			return a == b
		}
		return os.SameFile(a, b) && a.Size() == b.Size() && a.Mode() == b.Mode() && a.ModTime().Equal(b.ModTime())
	})
}
