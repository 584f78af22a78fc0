package savefile

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir"
)

// DefaultInterval is the usual time between saves.
const DefaultInterval = 10 * time.Second

// A Kept is a limiter whose file has been read and locked. Its methods must not be called concurrently.
type Kept struct {
	Limiter *weir.Limiter
	file    File
	stop    func() error // nil until Start
}

// Open reads and locks the file at path, and leaves it as it is.
func Open(path string, c weir.Config) (*Kept, error) {
	k := &Kept{file: File{Path: path}}
	var err error
	if k.Limiter, err = k.file.Read(c); err != nil {
		return nil, fmt.Errorf("%q was left as it is; mend it, or remove it to start afresh: %w", path, err)
	}
	if err := k.file.Lock(); err != nil {
		return nil, errors.Join(k.unsaved(err), k.Limiter.Close())
	}
	return k, nil
}

// Save saves the limiter now. It is for before Start.
func (k *Kept) Save() error { return k.unsaved(k.file.Save(k.Limiter)) }

// Start saves the limiter at each interval from now on, and tells report of each save that fails.
func (k *Kept) Start(interval time.Duration, report func(error)) {
	k.stop = k.file.Keep(k.Limiter, cmp.Or(interval, DefaultInterval), func(err error) { report(k.unsaved(err)) })
}

// Close makes a last save if Start has been called, unlocks the file and closes the limiter.
func (k *Kept) Close() (err error) {
	defer k.file.Unlock()
	if k.stop != nil {
		err = k.unsaved(k.stop())
	}
	return errors.Join(err, k.Limiter.Close())
}

func (k *Kept) unsaved(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot save the counts in %q: %w", k.file.Path, err)
}
