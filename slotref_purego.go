//go:build purego

package weir

// Without unsafe there are no shortcuts, and every call goes by way of its shard.

const hasShortcuts = false

func wordsFrom(*atomicWord, int) []atomicWord { return nil }

// A slotRef is the words from a slot on.
type slotRef []atomicWord

func refTo(words []atomicWord, at int) slotRef { return words[at:] }

func (s slotRef) word(column int) *atomicWord { return &s[column] }

func (s slotRef) isFirstOf([]atomicWord) bool { return false }
