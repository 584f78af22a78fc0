package main

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/statedir"
	"github.com/weir/weir/policy"
	"github.com/weir/weir/statefile"
)

// This file reads, opens and reloads the file of the proxy's --policy.

// inFile returns err, if there is one, as a mistake in the policy file.
func (o *proxyOptions) inFile(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %s", o.policyFile, strings.TrimPrefix(err.Error(), "policy: "))
}

// fileConfig returns the policy in the file, if it is one that this proxy can apply.
func (o *proxyOptions) fileConfig() (policy.Config, error) {
	c, err := policy.ReadFile(o.policyFile)
	if err != nil {
		return c, err
	}
	if c.Store.Redis != "" {
		return c, errors.New("store: redis: this proxy has no client for Redis; remove it to count in memory, or use weir's module for Caddy")
	}
	if err := c.Validate(); err != nil {
		return c, err
	}
	for i, l := range c.Limits {
		if err := o.checkLimit(l, c.AttributeHeaders); err != nil {
			return c, fmt.Errorf("limit %q: %w", l.Name, err)
		}
		c.Limits[i].Shadow = l.Shadow || o.shadow
	}
	return c, nil
}

// checkLimit refuses a valid limit that would not do here what it says.
func (o *proxyOptions) checkLimit(l policy.Limit, attributeHeaders map[string]string) error {
	for _, r := range l.Rules {
		if r.Algorithm == weir.AlgorithmConcurrency && o.upstream == nil {
			return fmt.Errorf("rules: %w", needsUpstream(r))
		}
	}
	type need struct {
		field      string
		attributes []string
		otherwise  string
	}
	const useBuiltIn = "use ip, method, host, path, user-agent or header:NAME"
	needs := []need{{"match", slices.Sorted(maps.Keys(l.Match)), useBuiltIn}, {"key", l.Key, useBuiltIn}, {"share", l.Share, useBuiltIn}}
	if isNumber := strings.Trim(l.Cost, "0123456789") == ""; !isNumber && l.DefaultCost == nil {
		needs = append(needs, need{"cost", []string{l.Cost}, "give a default_cost"})
	}
	if len(l.Plans) > 0 {
		needs = append(needs, need{"plans", []string{"plan"}, "remove the plans"})
	}
	if len(l.Weights) > 0 {
		needs = append(needs, need{"weights", []string{"plan"}, "remove the weights"})
	}
	for _, n := range needs {
		for _, name := range n.attributes {
			if attributeHeaders[name] == "" && !isInEveryRequest(name) {
				return fmt.Errorf("%s: no request to the proxy has the attribute %q; name a trusted proxy's header for it in attribute_headers, or %s",
					n.field, name, n.otherwise)
			}
		}
	}
	return nil
}

func isInEveryRequest(attribute string) bool {
	return slices.Contains([]string{"ip", "method", "host", "path", "user-agent"}, attribute) || strings.HasPrefix(strings.ToLower(attribute), "header:")
}

const storeRemedy = "name a directory that the proxy can write to in store.dir, or give --state none to lose the counts at each restart"

// openFile opens the policy that fileConfig has returned. Counts cannot move in a reload, which
// may add a quota. So a policy with no directory gets the default one even if it has no quota
// yet, and does without only if that fails.
func (p *proxy) openFile(c policy.Config, options policy.Options) (err error) {
	p.written = c.Store
	open := func(s policy.Store) (err error) {
		c.Store, p.store = s, s
		if p.policy, err = policy.Open(c, options); errors.Is(err, statefile.ErrTaken) {
			return fmt.Errorf("%w; start this proxy once that one has exited", err)
		}
		return err
	}
	switch {
	case !p.state.isDefault: // --state none
		return open(policy.Store{})
	case p.written.Dir != "":
		return open(p.written)
	}
	dir, err := p.state.locate()
	if err == nil {
		err = open(policy.Store{Dir: dir})
	}
	switch {
	case err == nil:
		p.logger.Printf("saving the counts in %s; see store.dir and --state", dir)
		return nil
	case slices.ContainsFunc(c.Limits, statedir.HasLastingUsage):
		return fmt.Errorf("%w; %s", err, storeRemedy)
	}
	p.logger.Printf("the counts are in memory alone, since none lasts a day and they cannot be saved: %v", err)
	return open(policy.Store{})
}

// reloadAtEach reloads the file at each signal, until the channel is closed.
func (p *proxy) reloadAtEach(signals <-chan os.Signal) {
	for range signals {
		if err := p.reload(); err != nil {
			p.logger.Printf("the reload failed, and nothing has changed: %v", p.inFile(err))
		} else {
			p.logger.Printf("reloaded %s", p.policyFile)
		}
	}
}

// reload puts all of the file in force, or none of it.
func (p *proxy) reload() error {
	c, err := p.fileConfig()
	if err != nil {
		return err
	}
	if c.Store == p.written || !p.state.isDefault { // any other is the policy's to refuse
		c.Store = p.store
	}
	if i := slices.IndexFunc(c.Limits, statedir.HasLastingUsage); i >= 0 && p.state.isDefault && c.Store.Dir == "" && p.store.Dir == "" {
		return fmt.Errorf("limit %q lasts a day or more, but the counts are not being saved; %s, and restart", c.Limits[i].Name, storeRemedy)
	}
	t, err := newTrust(c, p.exempt)
	if err != nil {
		return err
	}
	if err := p.policy.Reload(c); err != nil {
		return err
	}
	p.trust.Store(t)
	return nil
}
