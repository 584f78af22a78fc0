package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/weir/weir/cmd/weir-server/internal/envoy"
	"github.com/weir/weir/internal/statedir"
	"github.com/weir/weir/policy"
)

// This file chooses where the counts are kept, so that no restart renews a quota unasked.

const storeRemedy = "give a policy a store with redis or a dir that the server can write to, or give --no-save to lose the counts at each restart"

// openStore opens the rules on the policy's store. Counts cannot move in a reload, which may add a
// quota. So rules with no store get the default directory even if they have no quota yet, and do
// without only if that fails.
func (s *server) openStore(f files) error {
	if s.written = f.policy.Store; s.written != (policy.Store{}) || s.noSave {
		return s.open(f, s.written)
	}
	dir, err := statedir.Path(statedir.Name("server", s.httpAddr, fmt.Sprintf("%q %q", s.policyFile, s.envoyDir)) + ".limits")
	if err == nil {
		err = s.open(f, policy.Store{Dir: dir})
	}
	switch {
	case err == nil:
		s.logger.Info("saving the counts", "dir", dir)
		return nil
	case hasLastingUsage(f.policy, f.envoy):
		return fmt.Errorf("%w; %s", err, storeRemedy)
	}
	s.logger.Warn("the counts are in memory alone, since none lasts a day and they cannot be saved", "cause", err)
	return s.open(f, policy.Store{})
}

// checkSaved refuses a reload that brings a quota to a server that has not been able to save.
func (s *server) checkSaved(c policy.Config, rules *envoy.Config) error {
	if s.store == (policy.Store{}) && !s.noSave && hasLastingUsage(c, rules) {
		return errors.New("a rule or a ban lasts a day or more, but the counts are not being saved; " + storeRemedy + ", and restart")
	}
	return nil
}

// hasLastingUsage reports whether anything counts for a day or more. Envoy's rules may be nil.
func hasLastingUsage(c policy.Config, rules *envoy.Config) bool {
	return slices.ContainsFunc(c.Limits, statedir.HasLastingUsage) || rules != nil && rules.HasQuota()
}
