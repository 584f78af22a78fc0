// Mutants breaks the lock-free protocol on purpose, one way at a time, and
// requires the checks named for each way to fail. Arguments choose mutants by
// name. Run it from the repository's root; it changes no file there.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
)

// A check is some tests, and what they print when they catch a fault.
type check struct {
	name, dir, tests string
	verdict          string   // regular expression; a crash or a timeout does not count
	flags            []string // for the run with the fault
	defaultBuild     bool     // without the weirhooks tag
}

// A mutant replaces text that occurs exactly once in a file. To change several
// places, old and new each join that many texts with also.
type mutant struct {
	name, file, old, new string
	caughtBy             []check
}

const also = "\x00"

func main() {
	all := slices.Concat(mutants, kernelMutants, planMutants, reserveMutants, waitMutants, assemblyMutants)
	chosen := all
	if names := os.Args[1:]; len(names) > 0 {
		chosen = nil
		for _, name := range names {
			i := slices.IndexFunc(all, func(m mutant) bool { return m.name == name })
			if i < 0 {
				fmt.Fprintf(os.Stderr, "no mutant is named %q; see the lists in scripts/mutants\n", name)
				os.Exit(2)
			}
			chosen = append(chosen, all[i])
		}
	}
	status := 0
	for _, m := range chosen {
		if m.file == assembly && (runtime.GOOS != "linux" || runtime.GOARCH != "amd64") {
			fmt.Printf("%-22s skipped: %s is not built here\n", m.name, m.file)
			continue
		}
		if err := m.try(); err != nil {
			fmt.Fprintf(os.Stderr, "FAIL: %s: %v\n", m.name, err)
			status = 1
		}
	}
	os.Exit(status)
}

func (m mutant) try() error {
	dir, err := os.MkdirTemp("", "weir-mutant")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	overlay, err := m.write(dir)
	if err != nil {
		return err
	}
	var errs []error
	for _, c := range m.caughtBy {
		if err := c.passesUnchanged(); err != nil {
			return err
		}
		out, err := c.run(append([]string{"-overlay", overlay}, c.flags...)...)
		verdict := regexp.MustCompile(c.verdict).FindString(out)
		switch {
		case err == nil:
			errs = append(errs, fmt.Errorf("%s did not catch it", c.name))
		case strings.Contains(out, "[build failed]"):
			return fmt.Errorf("it does not compile:\n%s", out)
		case verdict == "":
			errs = append(errs, fmt.Errorf("%s failed without a verdict:\n%.2000s", c.name, out))
		default:
			fmt.Printf("%-22s caught by %-16s %s\n", m.name, c.name+":", verdict)
		}
	}
	return errors.Join(errs...)
}

// write puts the changed file in dir, and returns the path of an overlay for it.
func (m mutant) write(dir string) (string, error) {
	path, err := filepath.Abs(m.file)
	if err != nil {
		return "", err
	}
	source, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	mutated, news := string(source), strings.Split(m.new, also)
	for i, old := range strings.Split(m.old, also) {
		if n := strings.Count(mutated, old); n != 1 {
			return "", fmt.Errorf("it no longer applies: %s has %q %d times, want once", m.file, old, n)
		}
		mutated = strings.Replace(mutated, old, news[i], 1)
	}
	changed, overlay := filepath.Join(dir, filepath.Base(m.file)), filepath.Join(dir, "overlay.json")
	text, err := json.Marshal(map[string]map[string]string{"Replace": {path: changed}})
	return overlay, errors.Join(err,
		os.WriteFile(changed, []byte(mutated), 0o600),
		os.WriteFile(overlay, text, 0o600))
}

var passed = map[string]bool{}

// passesUnchanged makes sure that a failure is the mutant's doing.
func (c check) passesUnchanged() error {
	if !passed[c.tests] {
		if out, err := c.run(); err != nil {
			return fmt.Errorf("%s fails on the code as it is: %w\n%.2000s", c.name, err, out)
		}
		passed[c.tests] = true
	}
	return nil
}

func (c check) run(flags ...string) (string, error) {
	args := []string{"test", ".", "-vet=off", "-count=1", "-failfast", "-timeout=3m", "-run", c.tests}
	if !c.defaultBuild {
		args = append(args, "-tags=weirhooks")
	}
	cmd := exec.Command("go", append(args, flags...)...)
	cmd.Dir = c.dir
	out, err := cmd.CombinedOutput()
	return string(out), err
}
