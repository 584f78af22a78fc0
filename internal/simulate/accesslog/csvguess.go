package accesslog

import "slices"

// guessTable sets p.table where no header names all that is wanted. It finds the other
// columns by what the first row holds, or else by the order time, key, cost.
func (p *csvParser) guessTable(firstRow line, above []line) {
	cells, separator := p.splitRow(firstRow.text)
	p.table = p.newTable(separator, "", make([]string, len(cells)))
	for _, l := range above {
		if names := p.splitHeader(l.text, separator); len(names) >= len(cells) {
			p.table = p.newTable(separator, l.text, names)
		}
	}
	p.guessTime(cells)
	p.guessKey(cells)
	if p.header == "" && !p.namesCost() {
		p.guessCost(cells)
	}
}

func (p *csvParser) guessTime(cells []string) {
	times := p.freeColumns(cells, isTime)
	switch {
	case len(times) == 1:
		p.assign(roleTime, times[0])
	case p.header == "" && (len(times) == 0 || times[0] == 0):
		p.assign(roleTime, 0)
	}
}

func (p *csvParser) guessKey(cells []string) {
	addresses, rest := p.freeColumns(cells, isAddress), p.freeColumns(cells, isFilled)
	keyAndCost := len(rest) == 2 && p.header == "" && len(addresses) == 0
	switch {
	case len(addresses) == 1:
		p.assign(roleIP, addresses[0])
	case len(p.parts) == 0: // a policy's ip can only be an address
	case keyAndCost && isNumber(cells[rest[0]]) && !isNumber(cells[rest[1]]):
		p.assign(roleIP, rest[1])
	case keyAndCost || len(rest) == 1:
		p.assign(roleIP, rest[0])
	}
}

// guessCost takes a third column of numbers for the cost, as "time,key,cost" has it.
func (p *csvParser) guessCost(cells []string) {
	rest := p.freeColumns(cells, isFilled)
	switch {
	case len(cells) == 3 && len(rest) == 1 && isNumber(cells[rest[0]]):
		p.likelyCost = rest[0]
	case len(cells) == 2:
		p.likelyCost = 2 // later rows may have one
	}
	if p.CostField != noField {
		p.columns[slotCost], p.likelyCost = p.likelyCost, -1
	}
}

// freeColumns returns those that have no use yet, and whose cells pass the test.
func (p *csvParser) freeColumns(cells []string, test func(cell string) bool) (columns []int) {
	for i, cell := range cells {
		if !slices.Contains(p.columns, i) && i != p.likelyCost && test(cell) {
			columns = append(columns, i)
		}
	}
	return columns
}

// assign gives a column to the wants of a role that have none, unless the user named their field.
func (p *csvParser) assign(role role, column int) {
	for slot, w := range p.wants {
		if w.role == role && w.given == "" && p.columns[slot] < 0 {
			p.columns[slot] = column
		}
	}
}
