package show

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"fmt"

	"github.com/weir/weir/internal/clientkey"
)

// A Mask is the secret with which keys are hidden, since any of them may be a credential.
// Without the secret, a guess at a key cannot be checked against what is shown of it.
type Mask [32]byte

// NewMask returns a random mask.
func NewMask() *Mask {
	m := new(Mask)
	_, _ = rand.Read(m[:]) // it never fails
	return m
}

// Key returns key itself if it is empty or a client's address, and otherwise a digest of it,
// such as "key:5f1c09a2be47".
func (m *Mask) Key(key string) string {
	if key == "" || clientkey.IsAddress(key) {
		return key
	}
	mac := hmac.New(sha256.New, m[:])
	mac.Write([]byte(key))
	return fmt.Sprintf("key:%x", mac.Sum(nil)[:6])
}
