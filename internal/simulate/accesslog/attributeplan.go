package accesslog

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/weir/weir/internal/simulate/replay"
)

// A filePlan says where a line has the attributes of one policy file.
type filePlan struct {
	ip      int     // the slot of the client's address
	peer    int     // that of the address from which headers came, if an attribute has one
	proxies proxies // which give whole addresses, as a policy matches those
	others  []attributePlan
}

// An attributePlan says where a line has one attribute.
type attributePlan struct {
	replay.Attribute
	role role
	slot int
	// either is the slot that has the attribute's Header or, where that is not logged, its own
	// field. It is 0 if no header is looked for.
	either int
}

// attributeRoles are those of the attributes that servers have their own names for.
var attributeRoles = map[string]role{
	"ip": roleIP, "method": roleMethod, "path": rolePath,
	"host": roleHost, "header:Host": roleHost, "user-agent": roleAgent, "header:User-Agent": roleAgent,
}

var (
	// ipNames leaves out the names of keys that are no addresses.
	ipNames = slices.Concat(addressNames, strings.Fields(`address addr propertiesclientip`))
	// peerNames begins with those under which a server that finds the client itself logs its peer.
	peerNames = slices.Concat(strings.Fields(`requestremoteip realipremoteaddr clientaddr downstreamdirectremoteaddress`), ipNames)
)

func (p *plan) addFiles() error {
	var used []string
	for _, f := range p.Files {
		if err := p.addFile(f); err != nil {
			return err
		}
		for _, a := range f.Attributes {
			used = append(used, a.Name)
		}
	}
	slices.Sort(used)
	for _, name := range slices.Sorted(maps.Keys(p.AttributeFields)) {
		if !slices.Contains(used, name) {
			return fmt.Errorf("--attribute names %q, which no limit that is replayed uses; name one of %s", name, strings.Join(slices.Compact(used), ", "))
		}
	}
	return nil
}

func (p *plan) addFile(f *replay.PolicyFile) (err error) {
	whole, forwarded := f.IP, want{role: roleForwarded}
	if whole.IPv6Prefix = 128; len(whole.TrustedProxies) > 0 {
		forwarded = forwardedWant(whole)
	}
	address := p.attributeWant(f.Attributes[0])
	file := filePlan{ip: p.add(address)}
	if file.proxies, err = newProxies(whole, p.add(forwarded)); err != nil {
		return err
	}
	for _, a := range f.Attributes[1:] {
		own := p.attributeWant(a)
		at := attributePlan{Attribute: a, role: cmp.Or(attributeRoles[a.Name], roleField)}
		if a.Header != "" && p.AttributeFields[a.Name] == "" {
			either := newWant(roleHeader, a.Header)
			either.names, either.attribute = slices.Concat(either.names, own.names, synonymsOf(fold(own.given))), a.Name
			at.either, own.optional = p.add(either), true
			file.peer = cmp.Or(file.peer, p.add(want{role: roleField, names: slices.Concat(peerNames, address.names), optional: true}))
		}
		at.slot = p.add(own)
		file.others = append(file.others, at)
	}
	p.files = append(p.files, file)
	return nil
}

// add returns the slot of one more want.
func (p *plan) add(w want) int {
	p.wants = append(p.wants, w)
	return len(p.wants) - 1
}

// attributeWant returns the want for an attribute's own field.
func (p *plan) attributeWant(a replay.Attribute) (w want) {
	role, field := attributeRoles[a.Name], p.AttributeFields[a.Name]
	if role == roleIP {
		field = cmp.Or(field, p.IPField)
	}
	if role == "" {
		field = cmp.Or(field, a.Name)
	}
	header, isHeader := strings.CutPrefix(replay.AttributeName(field), "header:")
	switch {
	case p.AttributeFields[a.Name] == noField:
		return want{role: roleField, optional: true} // without names it is never found
	case isHeader:
		w = newWant(roleHeader, header)
	default:
		w = newWant(cmp.Or(role, roleField), field)
	}
	if role == roleIP && field == "" {
		w.names, w.optional = ipNames, a.Optional
	}
	w.attribute = a.Name
	return w
}
