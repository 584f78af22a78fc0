package caddylimit

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/savefile"
)

// storeFiles are the places for a limiter's snapshot. Caddy's data directory comes first,
// since instances often share their storage. Once the storage has the newer snapshot it
// stays in use, so that a data directory that comes and goes renews no quota.
type storeFiles struct {
	data    *place
	storage *place // nil unless "storage file_system" names another directory
	inUse   *place // where the counts were read, and once locked where they are saved
}

// A place is a snapshot's file in one directory.
type place struct {
	savefile.File
	saved       time.Time // zero if there was no file
	unenterable error     // why the directory cannot be entered, or nil
}

// storageDir returns the directory of a configuration's storage, or "" if it has no files.
func storageDir(ctx caddy.Context) string {
	if files, ok := ctx.Storage().(interface{ Filename(key string) string }); ok {
		return files.Filename("")
	}
	return ""
}

// findFiles chooses the place to read a file of that name from. It writes nothing.
func findFiles(name, storageDir string, logger *zap.Logger) (*storeFiles, error) {
	data := lookIn(caddy.AppDataDir(), name)
	f := &storeFiles{data: data, inUse: data}
	if storageDir == "" || storageDir == filepath.Clean(caddy.AppDataDir()) {
		return f, nowhereToSave(data.unenterable)
	}
	f.storage = lookIn(storageDir, name)
	if data.unenterable != nil && f.storage.unenterable != nil {
		return nil, nowhereToSave(data.unenterable, f.storage.unenterable)
	}
	other := f.storage
	if data.unenterable != nil || f.storage.saved.After(data.saved) {
		f.inUse, other = f.storage, data
	}
	if other.unenterable != nil {
		logger.Warn("any counts that were saved in the other directory are not read", zap.String("using", f.inUse.Path), zap.Error(other.unenterable))
	} else if !other.saved.IsZero() && !other.saved.Equal(f.inUse.saved) {
		logger.Warn("an older snapshot is not read, and can be removed", zap.String("using", f.inUse.Path), zap.String("older", other.Path))
	}
	return f, nil
}

// nowhereToSave adds the remedy to the causes, if there are any.
func nowhereToSave(causes ...error) error {
	if err := errors.Join(causes...); err != nil {
		return fmt.Errorf(`there is nowhere to save the counts: %w; mend that, or name a usable directory with "storage file_system"`, err)
	}
	return nil
}

func lookIn(dir, name string) *place {
	p := &place{File: savefile.File{Path: filepath.Join(dir, "weir", name), MakeDir: true}}
	if info, err := p.Stat(); err == nil {
		p.saved = info.ModTime()
	}
	p.unenterable = checkWayTo(p.Path)
	return p
}

// checkWayTo returns an error that names the first directory on the way to path that
// cannot be entered. One that is missing is no obstacle, since it can be made.
func checkWayTo(path string) error {
	_, err := os.Lstat(path)
	dir := filepath.Dir(path)
	if err == nil || errors.Is(err, fs.ErrNotExist) || dir == path {
		return nil
	}
	if above := checkWayTo(dir); above != nil {
		return above
	}
	return fmt.Errorf("cannot enter %s: %w", dir, errors.Unwrap(err))
}

func (f *storeFiles) read(c weir.Config) (*weir.Limiter, error) {
	limiter, err := f.inUse.Read(c)
	if err != nil {
		return nil, fmt.Errorf("%s was left as it is; mend it, or remove it to start afresh: %w", f.inUse.Path, err)
	}
	return limiter, nil
}

// lock settles where the counts are saved, and keeps other processes off that file. It locks
// the data directory's in any case, so that no second process starts from an older snapshot.
func (f *storeFiles) lock() error {
	dataErr := f.data.lock()
	if errors.Is(dataErr, savefile.ErrTaken) || f.storage == nil || dataErr == nil && f.inUse == f.data {
		return onlyIfTaken(dataErr)
	}
	storageErr := f.storage.lock()
	switch {
	case storageErr == nil:
		f.inUse = f.storage
	case dataErr == nil:
		f.inUse = f.data
		return onlyIfTaken(storageErr)
	case f.data.unenterable != nil:
		return nowhereToSave(dataErr, storageErr)
	default:
		f.inUse = f.data // which is read-only, so each save will log its failure
	}
	return nil
}

// onlyIfTaken lets Caddy start in spite of a directory that it cannot write to.
func onlyIfTaken(err error) error {
	if errors.Is(err, savefile.ErrTaken) {
		return fmt.Errorf("%w; start Caddy once that one has exited, or give each a data directory of its own with XDG_DATA_HOME", err)
	}
	return nil
}

func (p *place) lock() error {
	if p.unenterable != nil {
		return p.unenterable
	}
	return p.Lock()
}

func (f *storeFiles) unlock() {
	f.data.Unlock()
	if f.storage != nil {
		f.storage.Unlock()
	}
}
