package accesslog

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/clientkey"
	"github.com/weir/weir/internal/simulate/replay"
)

// Options say which fields of a log to read, and how. The zero value keys by
// address, finds the format and its fields, and takes times without a zone as UTC.
type Options struct {
	Format, LogFormat             string // a name, or else a template as nginx's log_format has it
	Key                           string // parts joined by commas: ip, path, user-agent, header:NAME, field:NAME
	TimeField, IPField, CostField string
	TimeZone                      string // of times that carry none: a name, "Local" or an offset
	DateOrder                     string // "dmy" or "mdy", for dates such as 01/02/2026
	IP                            httplimit.IPConfig
	Several                       bool // these options serve other files too, perhaps in other formats
	// Files are policies whose attributes are read too. If there is no Key, the first of
	// them says who the client is.
	Files []*replay.PolicyFile
	// AttributeFields has the field of any attribute that is not under its usual name, or "none".
	AttributeFields map[string]string
	ShowKeys        bool // summaries and errors may quote a log's text, which can hold credentials
}

// Validate returns an error that names the flag at fault.
func (o *Options) Validate() error {
	_, err := o.plan()
	return err
}

// A slot is the index of a want. Every plan wants a time, a cost, X-Forwarded-For, and
// then the parts of the key, and then the attributes of any policy files.
const (
	slotTime = iota
	slotCost
	slotForwarded
	slotKey
)

const (
	maxKeyParts = 8
	noField     = "none" // as the CostField, or an attribute's field
)

// keyRoles are the kinds of part that a key may have.
var keyRoles = map[string]role{"ip": roleIP, "path": rolePath, "user-agent": roleAgent, "field": roleField, "header": roleHeader}

// A plan is Options, checked and made ready for the parsers.
type plan struct {
	*Options
	wants      []want
	parts      []keyPart
	keyEnd     int // the slot after the key's
	files      []filePlan
	zone       *time.Location
	proxies    proxies
	candidates []*format
}

func (o *Options) plan() (p *plan, err error) {
	// A want without names is never found.
	p = &plan{Options: o, wants: []want{newWant(roleTime, o.TimeField), {role: roleCost}, {role: roleForwarded}}}
	if o.namesCost() {
		p.wants[slotCost] = newWant(roleCost, o.CostField)
	}
	if o.trustsProxies() {
		p.wants[slotForwarded] = forwardedWant(o.IP)
	}
	if order := strings.ToLower(o.DateOrder); order != "" && order != "dmy" && order != "mdy" {
		return nil, fmt.Errorf("--date-order is %q; use dmy or mdy", o.DateOrder)
	}
	if p.zone, err = parseZone(o.TimeZone); err != nil {
		return nil, fmt.Errorf("--time-zone is %q; write a name such as Europe/Paris, or an offset such as +02:00", o.TimeZone)
	}
	if p.proxies, err = newProxies(o.IP, slotForwarded); err != nil {
		return nil, fmt.Errorf("--trusted-proxy: %w", err)
	}
	var parts []string
	if o.Key != "" || len(o.Files) == 0 {
		parts = strings.Split(cmp.Or(o.Key, "ip"), ",")
	}
	if len(parts) > maxKeyParts {
		return nil, fmt.Errorf("--key has %d parts; use at most %d", len(parts), maxKeyParts)
	}
	for _, part := range parts {
		if err := p.addKeyPart(part); err != nil {
			return nil, err
		}
	}
	p.keyEnd = len(p.wants)
	if err := p.addFiles(); err != nil {
		return nil, err
	}
	p.candidates, err = candidates(o.Format, o.LogFormat)
	return p, err
}

func (o *Options) namesCost() bool     { return o.CostField != "" && o.CostField != noField }
func (o *Options) trustsProxies() bool { return len(o.IP.TrustedProxies) > 0 }

func (p *plan) addKeyPart(text string) error {
	kind, name, _ := strings.Cut(strings.TrimSpace(text), ":")
	part := keyPart{role: keyRoles[strings.ToLower(kind)], slot: len(p.wants)}
	takesName := part.role == roleField || part.role == roleHeader
	if part.role == "" || takesName != (name != "") {
		return fmt.Errorf("--key has the part %q; use ip, path, user-agent, header:NAME or field:NAME", text)
	}
	switch part.role {
	case roleIP:
		p.wants = append(p.wants, newWant(roleIP, p.IPField))
	case roleHeader:
		part.spell = clientkey.Speller(name)
		p.wants = append(p.wants, newWant(roleHeader, name), newWant(roleIP, p.IPField))
	default:
		p.wants = append(p.wants, newWant(part.role, name))
	}
	p.parts = append(p.parts, part)
	return nil
}

func parseZone(text string) (*time.Location, error) {
	if offset, ok := parseOffset(text); ok {
		return time.FixedZone(text, offset), nil
	}
	return time.LoadLocation(text)
}
