package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"github.com/weir/weir/cmd/weir-server/internal/configfile"
	"github.com/weir/weir/cmd/weir-server/internal/envoy"
	"github.com/weir/weir/policy"
)

// pollEvery is how often the files are looked at. Polling works on every file system, and with every
// way of replacing a file.
const pollEvery = 500 * time.Millisecond

// A source is some files that are reloaded together, all or none.
type source struct {
	name  string
	paths func() []string
	// read checks the files, and returns the function that puts them in force.
	read func() (apply func() error, _ error)

	tried, seen configfile.Stamp // at the last reload, and at the last poll
}

func (s *server) newSources() (all []*source) {
	add := func(name string, paths func() []string, read func() (func() error, error)) {
		stamp := configfile.StampOf(paths())
		all = append(all, &source{name, paths, read, stamp, stamp})
	}
	if s.policyFile != "" {
		add("policy", func() []string { return []string{s.policyFile} }, s.rereadPolicy)
	}
	if s.envoyDir != "" {
		add("envoy", s.envoyFiles, s.rereadEnvoy)
	}
	if s.tokenFile+s.adminTokenFile+s.tlsCert != "" {
		add("credentials", func() []string { return []string{s.tokenFile, s.adminTokenFile, s.tlsCert, s.tlsKey} }, s.rereadCredentials)
	}
	return all
}

func (s *server) envoyFiles() []string {
	files, _ := envoy.Files(s.envoyDir) // reading them will tell why
	return files
}

func (s *server) rereadPolicy() (func() error, error) {
	c, err := s.readPolicy()
	if c.Store == s.written { // any other is refused below
		c.Store = s.store
		err = cmp.Or(err, s.checkSaved(c, nil))
	}
	return func() error {
		switch {
		case s.policy != nil:
			return s.inPolicy(s.policy.Reload(c))
		case c.Store != s.store || len(c.Limits) > 0:
			return s.inPolicy(errors.New("the server started with only a store, so a change needs a restart"))
		}
		return nil
	}, err
}

func (s *server) rereadEnvoy() (func() error, error) {
	c, err := s.readEnvoy(s.logger)
	return func() error { return s.envoy.Reload(c) }, cmp.Or(err, s.checkSaved(policy.Config{}, c))
}

func (s *server) rereadCredentials() (func() error, error) {
	c, err := s.readCredentials()
	return func() error { s.credentials.Store(c); return nil }, err
}

// watch reloads the sources that change, and all of them at each hang-up, until ctx ends.
func (s *server) watch(ctx context.Context, hangUps <-chan os.Signal) {
	for tick := time.Tick(pollEvery); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
			s.poll()
		case <-hangUps:
			for _, from := range s.sources {
				s.reload(from, configfile.StampOf(from.paths()))
			}
		}
	}
}

// poll reloads the sources that have changed, once they have stayed the same since the last poll. A file
// that is half written may be valid, and the limits that it lacks would lose their counts.
func (s *server) poll() {
	for _, from := range s.sources {
		stamp := configfile.StampOf(from.paths())
		if stamp.Equal(from.seen) && !stamp.Equal(from.tried) {
			s.reload(from, stamp)
		}
		from.seen = stamp
	}
}

// reload puts in force the version of a source that has a stamp. If it is replaced while it is being read, a poll
// will find the next.
func (s *server) reload(from *source, stamp configfile.Stamp) {
	apply, err := from.read()
	if !stamp.Equal(configfile.StampOf(from.paths())) {
		return
	}
	if from.tried = stamp; err == nil {
		err = apply()
	}
	if s.metrics.noteReload(from.name, err); err != nil {
		s.logger.Error("the reload failed, and nothing has changed", "source", from.name, "error", err)
	} else {
		s.logger.Info("reloaded", "source", from.name)
	}
}
