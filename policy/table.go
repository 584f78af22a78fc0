package policy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/clientkey"
)

// A table is a Config that has been checked and prepared for requests. Loading it gives its limits
// their backends. After that it never changes, and a reload replaces it whole.
type table struct {
	store      Store
	attributes []attribute
	plans      map[string]int // those that some limit names, numbered from 1
	matchesIP  bool           // some limit does
	ipv6Bits   int
	addresses  *httplimit.IPResolver // gives whole addresses, for matching

	limits    []*limit // in the Config's order
	charged   []*limit // in the order of a request's claims
	byName    map[string]*limit
	byMonitor map[string]*part

	gate  admit.Gate // for Acquire
	clock weir.Clock // nil for the system's
}

// compile returns the table of c, with no backends, or the first mistake in c.
func compile(c Config) (*table, error) {
	t := &table{
		store: c.Store, attributes: slices.Clone(builtIn[:ipIndex+1]), ipv6Bits: cmp.Or(c.IPv6Prefix, clientkey.IPv6Bits),
		plans: map[string]int{}, byName: map[string]*limit{}, byMonitor: map[string]*part{},
	}
	if err := t.fill(c); err != nil {
		return nil, in("policy", err)
	}
	return t, nil
}

func (t *table) fill(c Config) error {
	if len(c.Limits) == 0 {
		return errors.New(`limits: there is none; add one, with a name, a key and a rule such as "10/s burst 20"`)
	}
	if err := cmp.Or(c.checkSizes(), in("store", c.Store.validate())); err != nil {
		return err
	}
	if err := t.trust(c); err != nil {
		return err
	}
	taken := map[string]bool{}
	for i := range c.Limits {
		if err := t.add(&c.Limits[i], taken); err != nil {
			return in(limitLabel(c.Limits[i].Name, i), err)
		}
	}
	// On a Cluster limits are charged in turn, and refunded if a later one denies. Those that all
	// clients share come last, so that one client's denied requests never hold the others' quota.
	t.charged = slices.Concat(
		slices.DeleteFunc(slices.Clone(t.limits), (*limit).isCommon),
		slices.DeleteFunc(slices.Clone(t.limits), func(l *limit) bool { return !l.isCommon() }),
	)
	return t.checkClaims()
}

// trust prepares what is believed of proxies.
func (t *table) trust(c Config) (err error) {
	switch {
	case c.IPv6Prefix < 0 || c.IPv6Prefix > 128:
		return fmt.Errorf("ipv6_prefix is %d; use 1 to 128", c.IPv6Prefix)
	case c.ClientIPHeader != "" && !isHeaderName(c.ClientIPHeader):
		return fmt.Errorf("client_ip_header is %.100q; write a header's name, such as X-Real-IP", c.ClientIPHeader)
	case len(c.TrustedProxies) == 0 && (c.ClientIPHeader != "" || len(c.AttributeHeaders) > 0):
		return errors.New("client_ip_header and attribute_headers are read only from trusted proxies; add trusted_proxies with their addresses")
	}
	t.addresses, err = httplimit.NewIPResolver(httplimit.IPConfig{TrustedProxies: c.TrustedProxies, Header: c.ClientIPHeader, IPv6Prefix: 128})
	if err != nil {
		return in("trusted_proxies", err)
	}
	for _, name := range slices.Sorted(maps.Keys(c.AttributeHeaders)) {
		i, err := t.use(name)
		switch header := c.AttributeHeaders[name]; {
		case err != nil:
		case i == ipIndex:
			err = errors.New("the ip has a field of its own; write client_ip_header")
		case !isHeaderName(header):
			err = fmt.Errorf("%s is %.100q; write a header's name, such as X-Tenant", name, header)
		default:
			t.attributes[i].trustedHeader = http.CanonicalHeaderKey(header)
		}
		if err != nil {
			return in("attribute_headers", err)
		}
	}
	return nil
}

// use returns the index of the attribute with that name, which it adds if it is new.
func (t *table) use(name string) (int, error) {
	a, err := parseAttribute(name)
	if err != nil {
		return 0, err
	}
	if i := slices.IndexFunc(t.attributes, func(o attribute) bool { return o.name == a.name }); i >= 0 {
		return i, nil
	}
	if len(t.attributes) == maxAttributes {
		return 0, fmt.Errorf("%q is one attribute too many; a policy uses at most %d, ip and plan among them", name, maxAttributes)
	}
	t.attributes = append(t.attributes, a)
	return len(t.attributes) - 1, nil
}

// usePlan returns the number of the plan with that name, which it adds if it is new.
func (t *table) usePlan(name string) int {
	if t.plans[name] == 0 {
		t.plans[name] = len(t.plans) + 1
	}
	return t.plans[name]
}

// add adds a limit. taken has the names so far in lower case: a name is also that of a file, and
// in a header, and there case may make no difference.
func (t *table) add(c *Limit, taken map[string]bool) error {
	switch lower := strings.ToLower(c.Name); {
	case c.Name == "":
		return errors.New("name: there is none; add one, under which the limit's counts are kept")
	case !isName(c.Name):
		return fmt.Errorf("the name is not valid; use 1 to %d bytes of printable text", maxName)
	case taken[lower]:
		return errors.New("the name is that of another limit; rename one")
	default:
		taken[lower] = true
	}
	l, err := t.newLimit(c)
	if err != nil {
		return err
	}
	for _, p := range l.parts {
		if other := t.byMonitor[p.monitorName]; other != nil {
			return fmt.Errorf("the name %q would also be a monitor's of limit %q; rename one", p.monitorName, other.limit.name)
		}
		t.byMonitor[p.monitorName] = p
	}
	l.index = uint16(len(t.limits))
	t.limits, t.byName[l.name] = append(t.limits, l), l
	if l.ban > 0 {
		t.gate.Ban = banOf
	}
	if l.wait > 0 {
		t.gate.Wait = waitOf
	}
	return nil
}

// checkClaims refuses a policy under which every request would have too many claims.
func (t *table) checkClaims() error {
	claims := 0
	for _, l := range t.limits {
		if len(l.match) == 0 {
			claims += len(l.parts)
		}
	}
	if claims > maxClaims {
		return in("limits", errTooManyLimits)
	}
	return nil
}

var errTooManyLimits = fmt.Errorf("%w: a request matches at most %d limits, of which one with both rates and a concurrency rule counts twice; "+
	"give the limits a narrower match", weir.ErrInvalidClaims, maxClaims)
