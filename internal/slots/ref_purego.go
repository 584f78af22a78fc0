//go:build purego

package slots

// HasDirectory says whether this build can use a [Directory], which needs unsafe.
const HasDirectory = false

// WordsFrom is never called in this build.
func WordsFrom(*Word, int) []Word { return nil }

// A Ref is an array's words from one slot on.
type Ref []Word

// RefTo returns a Ref to the slot at an index.
func RefTo(words []Word, at int) Ref { return words[at:] }

// refFrom is never called in this build.
func refFrom(*Word, int) Ref { return nil }

// Ref returns a Ref to the slot at an index.
func (a *Array) Ref(at int) Ref { return a.words[at:] }

// Word returns one of the slot's words.
func (r Ref) Word(column int) *Word { return &r[column] }

// IsFirstOf reports whether r is known to be the first slot of a, which it never is.
func (r Ref) IsFirstOf(*Array) bool { return false }

// IndexOf returns the index of r's slot, or -1 if that is another array's.
func (a *Array) IndexOf(r Ref) int {
	if at := len(a.words) - len(r); at >= 0 && &a.words[at] == &r[0] {
		return at
	}
	return -1
}
