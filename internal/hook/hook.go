// Package hook lets a test stop a goroutine just before an atomic step of the
// limiter. That needs the weirhooks build tag; without it, [At] compiles to
// nothing. The package knows the steps' names and nothing of what they do.
// It also lets a test put its own clock on the fast path.
package hook

// A Point names a place just before an atomic step.
type Point uint8

// The points, each with the step that follows it.
const (
	Load           Point = iota // loading a slot that has been found
	Clock                       // reading the clock, with the state loaded
	Reserve                     // counting a new key
	Insert                      // writing a tag
	Commit                      // replacing a state or block word
	LogAppend                   // replacing a log
	AddRate                     // giving a slot the rate of a plan
	Undo                        // giving back a partial charge
	Freeze                      // freezing one word
	FreezeLog                   // freezing one log, which has been loaded
	Offer                       // offering the result of a rebuild
	Copy                        // copying one slot
	Publish                     // replacing a shard's array
	ReadDirectory               // loading the rest of a directory entry
	LockDirectory               // locking or unlocking a directory entry
	WriteDirectory              // pointing a directory entry at an array
	Anchor                      // storing a new anchor for the clock
)

// A SteadyClock is a test's clock that never steps back, so that a limiter may use
// it on the fast path. Only a type that embeds [Steady] can be one.
type SteadyClock interface{ neverStepsBack() }

// Steady makes the clock that embeds it a [SteadyClock].
type Steady struct{}

func (Steady) neverStepsBack() {}
