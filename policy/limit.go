package policy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir"
)

// A limit is a Limit that has been checked. Attributes are indexes into its table's.
type limit struct {
	name  string
	index uint16 // among its table's limits
	match []condition
	key   []int
	// shares says that key has the attributes of a Share.
	shares bool
	// isPersonal says that each client has a budget of its own.
	isPersonal bool

	costFrom int    // the attribute that has the cost, or -1
	costName string // that attribute's name
	cost     int64  // if there is no such attribute, or it will not do; -1 if that is an error

	base      *tier
	plans     []*tier // by their numbers in the table; nil or missing if l does not name them
	overrides map[string]override
	parts     []*part
	// formerParts are the limiters in memory of parts that earlier reloads have dropped. They may have
	// bans, and keys cannot be listed, so each ban moves to a part that stays when its key next comes.
	formerParts []*weir.Limiter

	ban, wait                time.Duration
	shadow, hidden, showKeys bool
	maxKeys                  int
}

// isCommon reports whether all requests draw on one budget.
func (l *limit) isCommon() bool { return l.shares || len(l.key) == 0 }

// isSilent reports whether clients are told nothing of l's quota.
func (l *limit) isSilent() bool { return l.hidden || l.shadow }

func (t *table) newLimit(c *Limit) (*limit, error) {
	l := &limit{
		name: c.Name, shares: len(c.Share) > 0, ban: c.Ban, wait: c.Wait,
		shadow: c.Shadow, hidden: c.Hidden, showKeys: c.ShowKeys, maxKeys: c.MaxKeys,
	}
	if err := c.validate(); err != nil {
		return nil, err
	}
	if l.shadow {
		l.wait = 0
	}
	rules, concurrent, err := arrangeRules(c, t.store.Redis != "")
	if err != nil {
		return nil, in("rules", err)
	}
	l.base = &tier{rules: rules, weight: 1}
	l.split(concurrent)
	// Each step needs those before it.
	for _, step := range []func(*table, *Limit) error{l.setMatch, l.setKey, l.setPlans, l.setWeights, l.setOverrides, l.setCost} {
		if err := step(t, c); err != nil {
			return nil, err
		}
	}
	if l.ban > 0 && (!l.isPersonal || l.hidden) {
		return nil, errors.New("ban: in a limit that is hidden, or whose budget clients share, one client could shut out the rest; " +
			"give it a key such as [ip] and show it, or remove the ban")
	}
	return l, nil
}

// validate checks the fields that need no preparing.
func (c *Limit) validate() error {
	mostKeys := 1 << 30
	if len(c.Share) > 0 {
		mostKeys = 1 << 24
	}
	switch {
	case len(c.Key) > 0 && len(c.Share) > 0:
		return errors.New("both key and share are given; keep key for a budget each, or share for one ceiling")
	case len(c.Share) > 0 && (len(c.Plans) > 0 || len(c.Overrides) > 0):
		return errors.New("a share is one ceiling, which has no plans or overrides; give each plan a number in weights")
	case len(c.Share) == 0 && len(c.Weights) > 0:
		return errors.New("weights are for a share; write share in place of key, or give plans their own rules")
	case len(c.Key) == 0 && len(c.Overrides) > 0:
		return errors.New("overrides are for single keys; add a key, such as [tenant]")
	case c.Ban < 0 || c.Wait < 0:
		return fmt.Errorf("ban is %v and wait is %v; neither may be negative", c.Ban, c.Wait)
	case c.MaxKeys < 0 || c.MaxKeys > mostKeys:
		return fmt.Errorf("max_keys is %d; use 1 to %d", c.MaxKeys, mostKeys)
	}
	return nil
}

func (l *limit) setMatch(t *table, c *Limit) error {
	for _, name := range slices.Sorted(maps.Keys(c.Match)) {
		i, err := t.use(name)
		if err != nil {
			return in("match", err)
		}
		cond, err := newCondition(i, &t.attributes[i], c.Match[name])
		if err != nil {
			return in("match."+name, err)
		}
		l.match, t.matchesIP = append(l.match, cond), t.matchesIP || i == ipIndex
		if i == planIndex {
			for _, plan := range cond.exact {
				t.usePlan(plan)
			}
		}
	}
	return nil
}

func (l *limit) setKey(t *table, c *Limit) error {
	field, names := "key", c.Key
	if l.shares {
		field, names = "share", c.Share
	}
	if len(names) > maxKeyParts {
		return fmt.Errorf("%s has %d attributes; use at most %d", field, len(names), maxKeyParts)
	}
	for _, name := range names {
		i, err := t.use(name)
		if err != nil {
			return in(field, err)
		}
		l.key, l.isPersonal = append(l.key, i), l.isPersonal || !l.shares && t.attributes[i].tellsClientsApart()
	}
	return nil
}

func (l *limit) setCost(t *table, c *Limit) (err error) {
	l.costFrom, l.cost = -1, -1
	rules := l.base.rules
	isNumber := c.Cost == "" || strings.ContainsAny(c.Cost[:1], "+-.0123456789")
	switch {
	case c.Cost != "" && isConcurrency(rules[len(rules)-1]):
		return errors.New("cost: a concurrency rule counts requests, whatever their cost; remove the cost, or add a rate limit")
	case c.DefaultCost != nil && isNumber:
		return errors.New("default_cost stands in for an attribute; name that in cost, or remove default_cost")
	case c.DefaultCost != nil && *c.DefaultCost < 0:
		return fmt.Errorf("default_cost is %d; use a whole number, 0 or more", *c.DefaultCost)
	case !isNumber:
		if c.DefaultCost != nil {
			l.cost = *c.DefaultCost
		}
		l.costFrom, err = t.use(c.Cost)
		l.costName = t.attributes[l.costFrom].name
		return in("cost", err)
	}
	var ok bool
	if l.cost, ok = parseCost(cmp.Or(c.Cost, "1")); !ok {
		return fmt.Errorf("cost is %.40q; use a whole number, 0 or more, or the name of an attribute", c.Cost)
	}
	for _, r := range rules {
		if !isConcurrency(r) && r.Limit != 0 && l.cost > r.Capacity() && len(c.Plans)+len(c.Overrides) == 0 {
			return fmt.Errorf("a cost of %d can never fit rule %q; lower the cost, or raise the limit", l.cost, r)
		}
	}
	return nil
}

// parseCost reads up to 18 digits. It is on each request's path, where strconv shows.
func parseCost(text string) (cost int64, ok bool) {
	for _, c := range []byte(text) {
		if c < '0' || c > '9' {
			return 0, false
		}
		cost = cost*10 + int64(c-'0')
	}
	return cost, len(text) > 0 && len(text) <= 18
}

// applies reports whether a request matches l.
func (l *limit) applies(v *values) bool {
	for i := range l.match {
		if c := &l.match[i]; !c.holds(v[c.attribute]) {
			return false
		}
	}
	return true
}

// costOf returns what l's rate limits charge a request.
func (l *limit) costOf(v *values) (int64, error) {
	if l.costFrom < 0 {
		return l.cost, nil
	}
	if cost, ok := parseCost(v[l.costFrom]); ok {
		return cost, nil
	}
	if l.cost < 0 {
		return 0, fmt.Errorf("the cost %s is %.40q; give a whole number, 0 or more, of up to 18 digits", l.costName, v[l.costFrom])
	}
	return l.cost, nil
}

// errNoKey is wrapped by the error for a request that has nothing to count it under.
var errNoKey = errors.New("there is no key")

// keyOf returns the key that l counts a request under.
func (t *table) keyOf(l *limit, v *values) (string, error) {
	if l.shares && slices.ContainsFunc(l.key, func(i int) bool { return v[i] == "" }) || len(l.key) == 0 {
		return "", nil
	}
	if len(l.key) == 1 {
		return t.keyPart(l.key[0], v)
	}
	var parts [maxKeyParts]string
	for j, i := range l.key {
		var err error
		if parts[j], err = t.keyPart(i, v); err != nil {
			return "", err
		}
	}
	return weir.JoinKey(parts[:len(l.key)]...), nil
}

// keyPart returns what stands for one attribute in a request's key. Sending no User-Agent is as
// much a client's choice as sending any other, so that is never missing.
func (t *table) keyPart(i int, v *values) (string, error) {
	switch a := &t.attributes[i]; {
	case i != ipIndex && (v[i] != "" || a.kind == kindAgent):
		return a.key(v[i]), nil
	case v[ipIndex] != "":
		key, err := ipKey(v[ipIndex], t.ipv6Bits)
		if a.kind == kindHeader && strings.HasPrefix(key, a.header) { // as httplimit.Header has stored it
			key = a.header + "!" + key
		}
		return key, err
	case i == ipIndex:
		return "", fmt.Errorf("%w; give the attribute ip", errNoKey)
	default:
		return "", fmt.Errorf("%w; give the attribute %s, or an ip to stand in for it", errNoKey, a.name)
	}
}
