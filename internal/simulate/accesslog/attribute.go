package accesslog

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/clientkey"
	"github.com/weir/weir/internal/simulate/replay"
)

// Attributes returns those of the request that Next last returned, for each of the Options' Files.
func (r *Reader) Attributes() replay.Values { return r.attributes }

// readAttributes sets r.attributes from the current line. It returns key or, if there is no Key
// in the Options, the client as the first file knows it: by its first key that names one, or
// else by address.
func (r *Reader) readAttributes(key string) (string, error) {
	r.attributes = r.attributes[:0]
	for i := range r.files {
		f := &r.files[i]
		ip, err := r.wholeAddress(f)
		if err != nil {
			return "", err
		}
		r.attributes = r.attributes.Append(ip)
		namesClient := i == 0 && len(r.parts) == 0
		for j := range f.others {
			a := &f.others[j]
			text := r.attributeText(f, a)
			if text == redacted {
				return "", errRedacted
			}
			if text = a.spelt(text); a.IsCost && text != "" {
				text = r.spellCost(a, text)
			}
			if r.attributes = r.attributes.Append(text); namesClient && key == "" && text != "" && a.namesClient() {
				key = a.Name + "=" + text
			}
		}
		if namesClient && key == "" {
			key = network(ip, r.Files[0].IP.IPv6Prefix)
		}
	}
	return key, nil
}

// wholeAddress returns the client's, or "" if the line has none and the policy can do without.
func (r *Reader) wholeAddress(f *filePlan) (string, error) {
	if r.values[f.ip].text == "" && r.wants[f.ip].optional {
		return "", nil
	}
	ip, err := r.addressKey(f.ip, &f.proxies)
	if ip == "unix:" { // as nginx writes it
		ip = clientkey.Unix
	}
	return ip, err
}

// network returns the key of an address, of which so many bits count under IPv6.
func network(ip string, bits int) string {
	if strings.Contains(ip, ":") && isAddress(ip) {
		return clientkey.Peer(ip).Key(cmp.Or(bits, clientkey.IPv6Bits))
	}
	return ip
}

// attributeText returns the value of an attribute's own field or of its header. As in a
// server, the header counts only from a trusted proxy, and replaces what the request says of
// itself but not what the program does.
func (r *Reader) attributeText(f *filePlan, a *attributePlan) string {
	own, header := r.values[a.slot], r.values[a.either]
	if a.either == 0 || header.text == "" || header.field == own.field || own.text != "" && a.role == roleField {
		return own.text
	}
	peer := cmp.Or(r.values[f.peer].text, r.values[f.ip].text)
	if _, peer = cutLast(readList(trimQuotes(peer))); peer == "" || f.proxies.resolver.Trusts(peer) {
		return header.text
	}
	if r.clues.untrusted == "" {
		r.clues.untrusted = a.Name + "=header:" + a.Header
	}
	return own.text
}

// spelt returns the value that a server would have given a policy, from what it logged.
func (a *attributePlan) spelt(text string) string {
	switch {
	case text == "":
	case a.role == roleMethod:
		text, _, _ = strings.Cut(text, " ")
	case a.role == rolePath:
		_, text = splitTarget(text)
	case a.role == roleHost && strings.Contains(text, "/"):
		text, _ = splitTarget(text)
	}
	return text
}

// spellCost returns a cost in digits alone. One that is not surely a whole number is left for the
// policy to refuse or replace, and is noted, since a default_cost would hide it.
func (r *Reader) spellCost(a *attributePlan, text string) string {
	if isNumeric(text, "") {
		return text
	}
	if cost, err := parseCost(text); err == nil && strings.ContainsAny(text, "0123456789") {
		return strconv.FormatInt(cost, 10)
	}
	if r.clues.oddCost == "" {
		r.clues.oddCost = fmt.Sprintf("the cost %s is not always plainly a whole number, first on line %d. Such a request is invalid, "+
			"or costs its limit's default_cost. Write costs in digits alone.", a.Name, r.line.number)
	}
	return text
}

// namesClient reports whether a is a key that says who asks, and not just for what.
func (a *attributePlan) namesClient() bool { return a.IsKey && a.role == roleField && a.Name != "plan" }

// firstOf returns the first value that the log has had for an attribute.
func (r *Reader) firstOf(a *attributePlan) value {
	if a.either != 0 && r.first[a.slot].text == "" {
		return r.first[a.either]
	}
	return r.first[a.slot]
}

// clientValues returns the first value of each field that readAttributes knows clients by.
func (r *Reader) clientValues() (values []value) {
	if len(r.parts) > 0 {
		return nil
	}
	f := &r.files[0]
	for i := range f.others {
		if a := &f.others[i]; a.namesClient() {
			values = append(values, r.firstOf(a))
		}
	}
	return append(values, r.first[f.ip])
}

// attributeFields returns the field that each attribute has been found in, or nil if none is wanted.
func (r *Reader) attributeFields() map[string]string {
	if len(r.files) == 0 {
		return nil
	}
	fields := map[string]string{}
	for _, f := range r.files {
		fields["ip"] = cmp.Or(r.first[f.ip].field, noField)
		for i := range f.others {
			fields[f.others[i].Name] = cmp.Or(r.firstOf(&f.others[i]).field, noField)
		}
	}
	return fields
}

func (r *Reader) untrustedNote() string {
	if r.clues.untrusted == "" {
		return ""
	}
	return fmt.Sprintf("a header of attribute_headers was ignored where the logged address is not among trusted_proxies, as a server would ignore it. "+
		"If the log has the client's address in place of the proxy's, give --attribute %s.", r.clues.untrusted)
}
