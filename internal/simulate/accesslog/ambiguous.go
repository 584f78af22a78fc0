package accesslog

import (
	"slices"
	"strings"
)

// A client writes the beginning of X-Forwarded-For, and a proxy appends the client's address.
// Where a log does not mark the header's end beyond doubt, the client can write what looks
// like that end and the fields after it. Such a line has two readings, and is skipped.
const errTwoReadings problem = "it can be read in two ways, as a header or a user's name imitates the fields around it"

// hasSecondReading reports whether the line that has just been fitted to r could also have
// its X-Forwarded-For end elsewhere, so that the values that are wanted would change.
func (p *textParser) hasSecondReading(r *reading, text string) bool {
	readsList := r.list >= 0 && r.list < r.length
	switch {
	case !readsList:
		return false
	case p.format.rawQuotes:
		return hasRivalQuotes(text, r.takesAddressAfterList())
	case r.fields[r.list].stretches && r.fields[r.list].after != "":
		return p.fitsWithLongerList(r, text)
	}
	return false
}

// takesAddressAfterList reports whether the reading takes an address from beyond X-Forwarded-For.
func (r *reading) takesAddressAfterList() bool {
	return slices.ContainsFunc(r.sources, func(source int) bool { return source > r.list && r.names[source] == "ip" })
}

// fitsWithLongerList reports whether a line also fits with more of it taken for a list that
// has no quotes around it. A search that runs out of tries counts as a fit.
func (p *textParser) fitsWithLongerList(r *reading, text string) bool {
	list := p.values[r.list]
	if strings.Count(text, ",") == strings.Count(list, ",") { // a proxy appends after a comma
		return false
	}
	p.rival.whole, p.rival.list, p.rival.listLength = p.whole, &r.fields[r.list], len(list)
	return p.rival.match(r.template, text, r.length) || p.rival.tries == 0
}

// hasRivalQuotes reports whether quotes that a client sent leave the client of one of Envoy's
// lines in doubt. X-Forwarded-For is the first of five quoted fields in a row there.
func hasRivalQuotes(text string, clientComesLater bool) bool {
	const between, fieldsAfterList = `" "`, 4
	if strings.Count(text, between) <= fieldsAfterList {
		return false
	}
	if clientComesLater {
		return true
	}
	// The first piece ends with what was taken for the list. Any other that has enough
	// fields after it could be the list's true end.
	pieces := strings.Split(text, between)
	return slices.ContainsFunc(pieces[1:len(pieces)-fieldsAfterList], func(piece string) bool {
		end := piece[strings.LastIndexByte(piece, '"')+1:]
		return end == "-" || isAddress(end)
	})
}
