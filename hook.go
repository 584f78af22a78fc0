package weir

// A point names a place just before an atomic step of the protocol. Under the
// weirhooks build tag, tests can stop a goroutine there; otherwise the calls to
// hook compile to nothing.
type point uint8

const (
	pointLoad      point = iota // loading a slot that has been found
	pointClock                  // reading the clock, with the state loaded
	pointReserve                // counting a new key
	pointInsert                 // writing a tag
	pointCommit                 // replacing a state or block word
	pointLogAppend              // replacing a log
	pointUndo                   // giving back a partial charge
	pointFreeze                 // freezing one word
	pointFreezeLog              // freezing one log, which has been loaded
	pointPlan                   // offering a move
	pointCopy                   // copying one slot
	pointPublish                // replacing a shard's array
	pointFollow                 // loading the rest of a shortcut
	pointShortcut               // taking or releasing a shortcut, to renew it
	pointLead                   // making a shortcut lead to an array
	pointAnchor                 // storing a new anchor for the clock
)
