package main

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/weir/weir/internal/simulate/page"
	"github.com/weir/weir/internal/simulate/replay"
)

// checkPagePath refuses, before the replay, a path that is not fit for the
// page. It returns the path with symbolic links followed.
func checkPagePath(path string, logs []logFile) (string, error) {
	if info, err := os.Stat(path); err == nil {
		for _, l := range logs {
			if os.SameFile(info, l.info) {
				return "", usageError{fmt.Errorf("--html %s would overwrite an input; name another file", path)}
			}
		}
		// With "--html *.log", the shell makes the first log the page's path. It
		// must not be overwritten.
		isPage := strings.HasPrefix(strings.ToLower(filepath.Ext(path)), ".htm")
		if !info.Mode().IsRegular() || info.Size() > 0 && !isPage {
			return "", usageError{fmt.Errorf("--html %s exists and is not an .html file; name another, such as report.html", path)}
		}
		if path, err = filepath.EvalSymlinks(path); err != nil {
			return "", err
		}
	}
	f, err := createBeside(path)
	if err != nil {
		return "", err
	}
	return path, errors.Join(f.Close(), os.Remove(f.Name()))
}

// writePage writes the whole page to path, or leaves path as it was.
func writePage(path string, r *replay.Report) error {
	var b bytes.Buffer
	if err := page.Write(&b, r); err != nil {
		return err
	}
	f, err := createBeside(path)
	if err != nil {
		return err
	}
	if old, err := os.Stat(path); err == nil {
		_ = f.Chmod(old.Mode().Perm()) // not every file system has modes
	}
	_, err = b.WriteTo(f)
	if err = errors.Join(err, f.Close()); err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		_ = os.Remove(f.Name())
		return fmt.Errorf("--html %s: %w", path, err)
	}
	return nil
}

// createBeside makes a temporary file in path's directory. Unlike
// os.CreateTemp, it leaves the permissions to the umask.
func createBeside(path string) (*os.File, error) {
	f, err := os.OpenFile(filepath.Join(filepath.Dir(path), ".weir-"+rand.Text()), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, fmt.Errorf("--html %s: %w", path, errors.Unwrap(err))
	}
	return f, nil
}
