package httplimit

import (
	"iter"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/weir/weir"
)

// This file joins one decision's headers with those that a response has already, from
// another claim, another middleware or an upstream server.

// keepsLegacy reports whether the legacy headers in h are to stay in place of d's. They
// cannot say what they count, so a rate always goes before a concurrency rule, which is
// known by having no reset time. Otherwise a denial goes first, and then the fewest
// units remaining.
func (p *Reporter) keepsLegacy(h http.Header, d *weir.Decision) bool {
	text := first(h[fieldRemaining])
	if text == "" {
		return false
	}
	// An upstream may state a rate without a reset time.
	if isRate := len(h[fieldReset]) > 0 || p.relays && d.Allowed; isRate == d.Concurrent {
		return isRate
	}
	n, err := strconv.ParseInt(text, 10, 64)
	return d.Allowed && err == nil && n <= remaining(d)
}

// An item is a member of the RateLimit field, such as "api";r=7;t=3.
type item struct {
	text       string
	concurrent bool
}

// gathered is the items of one request's claims, on their way to a header that had none. It spares
// them the parsing of mergeIETF for as long as their names differ, and gives the same result.
type gathered struct {
	items     [fewClaims]gatheredItem // in the header's order
	n         int
	isFlushed bool
}

type gatheredItem struct {
	item
	policies string
	units    int64
}

func (g *gathered) add(h http.Header, added item, policies string, units int64) {
	own := g.items[:g.n]
	if g.isFlushed || g.n == len(g.items) || slices.ContainsFunc(own, func(o gatheredItem) bool { return shareName(o.policies, policies) }) {
		g.flush(h)
		mergeIETF(h, added, policies)
		return
	}
	units = min(units, maxInteger)
	at := slices.IndexFunc(own, func(o gatheredItem) bool {
		return o.concurrent && !added.concurrent || o.concurrent == added.concurrent && units < o.units
	})
	if at < 0 {
		at = g.n
	}
	g.n = len(slices.Insert(own, at, gatheredItem{added, policies, units}))
}

// flush writes the items to h, once.
func (g *gathered) flush(h http.Header) {
	if n := g.n; n > 0 && !g.isFlushed {
		lines := make([]string, 2*n)
		for i, it := range g.items[:n] {
			lines[i], lines[n+i] = it.text, it.policies
		}
		h[fieldRateLimit], h[fieldPolicy], g.isFlushed = lines[:n:n], lines[n:], true
	}
}

// shareName reports whether two lists of policies, as newPolicy writes them, may have a name in common.
func shareName(a, b string) bool {
	if strings.Contains(a, `\`) || strings.Contains(b, `\`) { // a name may then have quotes in it
		return true
	}
	for name := range quotedNames(a) {
		for other := range quotedNames(b) {
			if len(name) == len(other) && strings.EqualFold(name, other) {
				return true
			}
		}
	}
	return false
}

// quotedNames yields each text between quotes.
func quotedNames(list string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for name, ok := "", true; ok; {
			_, list, _ = strings.Cut(list, `"`)
			if name, list, ok = strings.Cut(list, `"`); ok && !yield(name) {
				return
			}
		}
	}
}

// mergeIETF adds an item and the policies of its backend to h. Each item gets a line, the
// rates first and then by fewest units remaining. Names in a field must differ by more
// than case, so of two items with one name only the tighter is kept.
func mergeIETF(h http.Header, added item, policies string) {
	lists := slices.Clone(h[fieldPolicy])
	concurrent := slices.DeleteFunc(members(lists...), func(policy string) bool { return !strings.HasSuffix(policy, concurrentUnit) })
	var items []item
	for _, text := range members(h[fieldRateLimit]...) {
		items = append(items, item{text, hasName(concurrent, text)})
	}
	paired := len(lists) == len(items) // then lists[i] describes the backend of items[i]

	for {
		i := slices.IndexFunc(items, func(it item) bool { return sameName(it.text, added.text) })
		if i < 0 {
			break
		}
		switch old := &items[i]; {
		case added.concurrent && !old.concurrent:
			added.text, policies = markConcurrent(added.text), markConcurrent(policies)
		case old.concurrent && !added.concurrent && paired:
			old.text, lists[i] = markConcurrent(old.text), markConcurrent(lists[i])
		case !added.before(*old):
			return
		default:
			if items = slices.Delete(items, i, i+1); paired {
				lists = slices.Delete(lists, i, i+1)
			}
		}
	}
	at := slices.IndexFunc(items, added.before)
	if at < 0 {
		at = len(items)
	}
	lines := make([]string, 0, len(items)+1)
	for _, it := range items {
		lines = append(lines, it.text)
	}
	h[fieldRateLimit] = slices.Insert(lines, at, added.text)

	for i := range lists {
		lists[i] = without(lists[i], added.text)
	}
	lists = slices.Insert(lists, min(at, len(lists)), without(policies, members(lists...)...))
	h[fieldPolicy] = slices.DeleteFunc(lists, func(list string) bool { return list == "" })
}

// before reports whether it is to be listed before o.
func (it item) before(o item) bool {
	if it.concurrent != o.concurrent {
		return o.concurrent
	}
	return units(it.text) < units(o.text)
}

// units returns the units that an item says remain, or more than any if it does not say.
func units(text string) int64 {
	for parameter := range strings.SplitSeq(text[len(nameOf(text)):], ";") {
		if name, value, _ := strings.Cut(strings.Trim(parameter, " \t"), "="); name == "r" || name == "a" {
			if n, err := strconv.ParseInt(value, 10, 64); err == nil {
				return n
			}
		}
	}
	return maxInteger + 1
}

// members splits the lines of a structured list.
func members(lines ...string) (all []string) {
	for _, line := range lines {
		for line != "" {
			end := indexUnquoted(line, ',')
			if member := strings.Trim(line[:end], " \t"); member != "" {
				all = append(all, member)
			}
			line = line[min(end+1, len(line)):]
		}
	}
	return all
}

// without returns a list less the members that have the name of one of others.
func without(list string, others ...string) string {
	return strings.Join(slices.DeleteFunc(members(list), func(member string) bool { return hasName(others, member) }), ", ")
}

// hasName reports whether one of all has the name of member.
func hasName(all []string, member string) bool {
	return slices.ContainsFunc(all, func(o string) bool { return sameName(o, member) })
}

// nameOf returns a member less its parameters.
func nameOf(member string) string { return member[:indexUnquoted(member, ';')] }

func sameName(a, b string) bool {
	return strings.EqualFold(strings.Trim(nameOf(a), `"`), strings.Trim(nameOf(b), `"`))
}

// markConcurrent lengthens the name of a concurrency rule's item or policy.
func markConcurrent(member string) string {
	end := len(strings.TrimSuffix(nameOf(member), `"`))
	return member[:end] + "-concurrent" + member[end:]
}

// indexUnquoted returns the index of the first c outside a quoted string, or len(s).
func indexUnquoted(s string, c byte) int {
	for i, quoted := 0, false; i < len(s); i++ {
		switch {
		case s[i] == '"':
			quoted = !quoted
		case quoted && s[i] == '\\':
			i++
		case !quoted && s[i] == c:
			return i
		}
	}
	return len(s)
}
