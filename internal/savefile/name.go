package savefile

import (
	"crypto/sha256"
	"fmt"
	"net/url"
)

// maxName leaves room, within the usual 255 bytes, for a temporary file's suffixes.
const maxName = 200

// Name returns the name of the file for a limit's rate limits, or for its concurrency rule. Only
// the bans of that one are saved, since its requests end with the process.
func Name(limit string, concurrent bool) string {
	name := url.QueryEscape(limit)
	if len(name) > maxName {
		name = fmt.Sprintf("%x", sha256.Sum256([]byte(limit)))
	}
	if concurrent {
		return name + ".bans"
	}
	return name + ".snapshot"
}
