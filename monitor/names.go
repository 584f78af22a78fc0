package monitor

import (
	"hash/maphash"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/show"
)

// A namer gives each key the name under which it is listed and logged.
type namer struct {
	seed   maphash.Seed
	mask   *show.Mask // nil if keys are shown, or left to redact
	redact func(string) string
}

func newNamer(c Config) *namer {
	n := &namer{seed: maphash.MakeSeed(), redact: c.Redact}
	if !c.ShowKeys && c.Redact == nil {
		n.mask = show.NewMask()
	}
	return n
}

// KeyName returns the name under which key appears in m's log, page and [Snapshot]. By
// default that is a digest, such as "key:5f1c09a2be47", unless key is an address. Only m and
// its plans give key that digest.
func (m *Monitor) KeyName(key string) string { return m.names.name(key) }

func (n *namer) hash(key string) uint64 { return maphash.String(n.seed, key) }

func (n *namer) name(key string) string { return n.nameFrom(key, n.hash(key)) }

// nameFrom names a key by its hash and its start, of which it needs maxText+1 bytes. That is
// all that the list of most-denied keys keeps.
func (n *namer) nameFrom(start string, hash uint64) string {
	switch {
	case n.redact != nil:
		return display(n.redact(strings.Clone(start[:min(len(start), maxText)])))
	case n.mask == nil:
		return display(start)
	case len(start) > maxText:
		return n.mask.Key(start[:maxText] + strconv.FormatUint(hash, 16))
	}
	return display(n.mask.Key(start))
}

// minHidden is the length of the shortest key that is looked for in an error. Shorter ones
// would be found in ordinary words.
const minHidden = 4

// errorText returns the text of a backend's error, with the key's name in place of the key.
func (n *namer) errorText(err error, key string) string {
	if showsKeys := n.mask == nil && n.redact == nil; showsKeys || len(key) < minHidden {
		return err.Error()
	}
	name, quoted := n.name(key), strconv.Quote(key)
	return strings.NewReplacer(key, name, quoted[1:len(quoted)-1], name).Replace(err.Error())
}
