package replay

import "encoding/binary"

// Values are texts end to end, each after its length. A request's attributes wait for their turn
// in this form, and are then dropped, so a log whose every path is different takes no more memory.
type Values []byte

// Append returns v with one more text.
func (v Values) Append(text string) Values {
	return append(binary.AppendUvarint(v, uint64(len(text))), text...)
}

// cut removes the first text, and returns it.
func (v *Values) cut() string {
	length, n := binary.Uvarint(*v)
	text := (*v)[n : n+int(length)]
	*v = (*v)[n+int(length):]
	return string(text)
}

// lineValues has the Values of each event of the batch that is being read.
type lineValues struct {
	all  Values
	ends []int // where each event's end in all
}

// add keeps a copy of v, and returns its number.
func (l *lineValues) add(v Values) uint32 {
	l.all = append(l.all, v...)
	l.ends = append(l.ends, len(l.all))
	return uint32(len(l.ends) - 1)
}

// take empties l, and returns its Values in the order of the sorted batch.
func (l *lineValues) take(batch []request) Values {
	if len(l.all) == 0 {
		return nil
	}
	sorted := make(Values, 0, len(l.all))
	for _, r := range batch {
		start := 0
		if r.line > 0 {
			start = l.ends[r.line-1]
		}
		sorted = append(sorted, l.all[start:l.ends[r.line]]...)
	}
	l.all, l.ends = l.all[:0], l.ends[:0]
	return sorted
}

// move moves the first n texts of from to the end of v.
func (v *Values) move(from *Values, n int) {
	end := 0
	for range n {
		length, size := binary.Uvarint((*from)[end:])
		end += size + int(length)
	}
	*v, *from = append(*v, (*from)[:end]...), (*from)[end:]
}
