package accesslog

import (
	"fmt"
	"slices"
	"strings"
)

// A want is one value that is looked for in each line.
type want struct {
	role   role
	names  []string // folded, best first
	given  string   // the name as the user wrote it, if they did
	header string   // in lower case; if the field is a header, this ends in its exact name

	attribute string // of a policy, if that is what it is for
	optional  bool   // a log may lack it, whatever its role
}

// A role is what a field is read for.
type role string

const (
	roleTime      role = "time"
	roleCost      role = "cost"
	roleForwarded role = "X-Forwarded-For"
	roleIP        role = "address or key"
	rolePath      role = "path"
	roleAgent     role = "User-Agent"
	roleMethod    role = "method"
	roleHost      role = "host"
	roleField     role = "named"
	roleHeader    role = "header" // followed by a roleIP, which stands in where the header is empty
)

// newWant returns the want for a role, by the name that the user gave or else by the usual ones.
func newWant(r role, given string) want {
	w := want{role: r, given: given, header: strings.ToLower(given)}
	switch name := fold(given); {
	case given == "":
		w.names = usualNames[r]
	case r == roleHeader:
		w.names = headerNames(name)
	case r == roleIP:
		w.names = append([]string{name}, headerNames(name)...)
	default:
		w.names = []string{name}
	}
	if r == roleForwarded || fold(given) == "xforwardedfor" {
		w.header = "x-forwarded-for"
	} else if r == roleAgent {
		w.header = "user-agent"
	}
	return w
}

// needed reports whether a log must have w.
func (w *want) needed() bool {
	return !w.optional && (w.given != "" || w.role != roleCost && w.role != roleForwarded)
}

// rank returns how good a name is for w: the more the better, and 0 if it is not one of w's.
func (w *want) rank(name string) int {
	if i := slices.Index(w.names, fold(name)); i >= 0 && name != "" {
		return len(w.names) - i
	}
	return 0
}

// find returns the index of the best name for w, or -1. A name may have a unit, as in "time (UTC)".
func (w *want) find(names []string) int {
	found, best := -1, 0
	for i, name := range names {
		rank := w.rank(name)
		if unit := strings.IndexAny(name, "(["); unit >= 0 {
			rank = max(rank, w.rank(name[:unit]))
		}
		if rank > best {
			found, best = i, rank
		}
	}
	return found
}

// acceptsHeader reports whether a header whose name folds to one of w's is the one that
// is meant. The user may write an underscore for a hyphen, but a client may not.
func (w *want) acceptsHeader(name string) bool {
	name = strings.ToLower(name)
	return w.header == "" || strings.HasSuffix(w.header, name) || strings.HasSuffix(strings.ReplaceAll(w.header, "_", "-"), name)
}

// missing says that a line lacks w, and what to do about it.
func (w *want) missing() problem {
	switch {
	case w.attribute != "":
		return problem(fmt.Sprintf("no field for the attribute %s; name one with --attribute %[1]s=FIELD or, if no request has it, give --attribute %[1]s=%s",
			w.attribute, noField))
	case w.given != "":
		return problem(fmt.Sprintf("no field named %q", w.given))
	case w.role == roleTime:
		return "no time field; name it with --time-field"
	}
	return problem("no " + w.role + " field; name it with --key field:NAME")
}
