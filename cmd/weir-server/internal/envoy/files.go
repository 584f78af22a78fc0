package envoy

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/weir/weir/cmd/weir-server/internal/configfile"
)

// The most that a configuration may have.
const (
	maxFiles   = 1000 // directories among them
	maxBytes   = 8 << 20
	maxNesting = 4       // of directories
	maxItems   = 100_000 // descriptors and names to replace, with those that an alias repeats
)

// Files returns the paths of the files in and below dir. It follows links, and leaves out the names
// that begin with a dot, as those of a ConfigMap's own entries do.
func Files(dir string) (files []string, _ error) {
	seen := 0
	var walk func(dir string, depth int) error
	walk = func(dir string, depth int) error {
		entries, err := os.ReadDir(dir)
		for i := 0; i < len(entries) && err == nil; i++ {
			if strings.HasPrefix(entries[i].Name(), ".") {
				continue
			}
			path := filepath.Join(dir, entries[i].Name())
			if seen++; seen > maxFiles || depth > maxNesting {
				return fmt.Errorf("%s is beyond %d files or %d levels of directories; name a directory that has only the rules", path, maxFiles, maxNesting)
			}
			switch info, statErr := os.Stat(path); {
			case statErr != nil || info.Mode().IsRegular(): // reading it will tell of the error
				files = append(files, path)
			case info.IsDir():
				err = walk(path, depth+1)
			default: // opening a pipe could wait for ever
				err = fmt.Errorf("%s is neither a file nor a directory; move it, or begin its name with a dot", path)
			}
		}
		return err
	}
	if err := walk(dir, 1); err != nil {
		return nil, err
	}
	if len(files) == 0 {
		return nil, fmt.Errorf("%s has no files; put a YAML file there for each domain", dir)
	}
	return files, nil
}

// Load reads and checks the files in dir, whatever their names end in.
func Load(dir string) (*Config, error) {
	files, err := Files(dir)
	if err != nil {
		return nil, err
	}
	c, room := newConfig(), maxBytes
	for _, path := range files {
		data, err := configfile.Read(path, maxBytes)
		if err != nil {
			return nil, err
		}
		if room -= len(data); room < 0 {
			return nil, fmt.Errorf("the files in %s have more than %d MiB; name a directory that has only the rules", dir, maxBytes>>20)
		}
		if err := c.addFile(path, data); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	if err := c.validate(); err != nil {
		return nil, fmt.Errorf("%s: %w", dir, err)
	}
	return c, nil
}
