package accesslog

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"strings"
	"time"
)

const maxKeyParts = 8

// Options say which fields of a log to read, and how. The zero value keys by
// address, guesses the fields and takes times without a zone as UTC.
type Options struct {
	Key        string // parts joined by commas: ip, path, user-agent, header:NAME, field:NAME
	TimeField  string
	IPField    string
	CostField  string
	TimeZone   string // of times that carry none: a name, "Local" or an offset
	DateOrder  string // "dmy" or "mdy", for dates such as 01/02/2026
	IPv6Prefix int    // 0 means 64
}

// Help describes the flags that Register defines.
const Help = `  --key PART[,PART...]     what has a budget of its own: ip (default), path,
                           user-agent, header:NAME or field:NAME
  --ipv6-prefix BITS       how much of an IPv6 address is a client (default 64)
  --time-field NAME        the JSON field or CSV column (name or number) of the time
  --ip-field NAME          the field of the client's address
  --cost-field NAME        the field of a request's cost; "none" counts each as 1
  --time-zone ZONE         for times without one: Europe/Paris, +02:00 (default UTC)
  --date-order dmy|mdy     how to read dates such as 01/02/2026
`

// Register defines the flags that set o.
func (o *Options) Register(flags *flag.FlagSet) {
	given := false
	flags.Func("key", "", func(s string) error {
		if given {
			return errors.New("all rules share one key; to combine parts, write --key ip,path")
		}
		o.Key, given = s, true
		return nil
	})
	flags.StringVar(&o.TimeField, "time-field", "", "")
	flags.StringVar(&o.IPField, "ip-field", "", "")
	flags.StringVar(&o.CostField, "cost-field", "", "")
	flags.StringVar(&o.TimeZone, "time-zone", "", "")
	flags.StringVar(&o.DateOrder, "date-order", "", "")
	flags.Func("ipv6-prefix", "", func(s string) error {
		n, ok := number([]byte(s))
		if !ok || n < 1 || n > 128 {
			return errors.New("use 1 to 128")
		}
		o.IPv6Prefix = int(n)
		return nil
	})
}

// Validate returns an error that names the flag at fault.
func (o *Options) Validate() error {
	_, err := o.plan()
	return err
}

// A role is what a field is read for.
type role uint8

const (
	roleTime role = iota
	roleCost
	roleIP
	rolePath
	roleAgent
	roleField
	roleHeader // followed by a roleIP, which stands in where the header is empty
)

// A want is one value needed of each line.
type want struct {
	role  role
	names []string // folded, best first
	given string   // the name as the user wrote it, if they did
}

// Every plan wants a time and a cost, and then the parts of the key.
const (
	slotTime = iota
	slotCost
	slotKey
	maxSlots = slotKey + 2*maxKeyParts
)

// A plan is Options, checked and made ready for the parsers.
type plan struct {
	wants     []want
	zone      *time.Location
	dateOrder string
	prefix    int
}

func (o *Options) plan() (*plan, error) {
	p := &plan{dateOrder: strings.ToLower(o.DateOrder), prefix: cmp.Or(o.IPv6Prefix, 64)}
	if p.prefix < 1 || p.prefix > 128 {
		return nil, fmt.Errorf("--ipv6-prefix is %d; use 1 to 128", p.prefix)
	}
	if p.dateOrder != "" && p.dateOrder != "dmy" && p.dateOrder != "mdy" {
		return nil, fmt.Errorf("--date-order is %q; use dmy or mdy", o.DateOrder)
	}
	var err error
	if p.zone, err = loadZone(o.TimeZone); err != nil {
		return nil, fmt.Errorf("--time-zone is %q; write a name such as Europe/Paris, or an offset such as +02:00", o.TimeZone)
	}
	p.wants = []want{newWant(roleTime, o.TimeField, timeNames), newWant(roleCost, o.CostField, costNames)}
	if o.CostField == "none" {
		p.wants[slotCost] = want{role: roleCost}
	}
	parts := strings.Split(cmp.Or(o.Key, "ip"), ",")
	if len(parts) > maxKeyParts {
		return nil, fmt.Errorf("--key has %d parts; use at most %d", len(parts), maxKeyParts)
	}
	for _, part := range parts {
		w, ok := o.keyPart(strings.TrimSpace(part))
		if !ok {
			return nil, fmt.Errorf("--key has the part %q; use ip, path, user-agent, header:NAME or field:NAME", part)
		}
		p.wants = append(p.wants, w)
		if w.role == roleHeader {
			p.wants = append(p.wants, newWant(roleIP, o.IPField, ipNames))
		}
	}
	return p, nil
}

func (o *Options) keyPart(part string) (want, bool) {
	kind, name, _ := strings.Cut(part, ":")
	switch kind = strings.ToLower(kind); {
	case kind == "field" && name != "":
		return newWant(roleField, name, nil), true
	case kind == "header" && name != "":
		return want{role: roleHeader, names: headerNames(name), given: name}, true
	case name != "":
	case kind == "ip":
		return newWant(roleIP, o.IPField, ipNames), true
	case kind == "path":
		return newWant(rolePath, "", pathNames), true
	case kind == "user-agent":
		return newWant(roleAgent, "", agentNames), true
	}
	return want{}, false
}

func newWant(r role, given string, guesses []string) want {
	if given != "" {
		guesses = []string{fold(given)}
	}
	return want{role: r, names: guesses, given: given}
}

func loadZone(name string) (*time.Location, error) {
	if offset, ok := parseOffset([]byte(name)); ok {
		return time.FixedZone(name, int(offset)), nil
	}
	return time.LoadLocation(name)
}
