package policy

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
)

// This file turns a receipt into a ticket and back. A ticket is URL-safe base64 of a salt, a
// counter, and the receipt under AES-256-GCM. Each process seals with a key of its own, which any
// replica can derive from the salt. So the counter can be the nonce, and none is ever used twice.

const (
	minKeySize = 16
	saltSize   = 16
	nonceSize  = 12 // the salt's last four bytes, and the counter
	headSize   = saltSize + 8
	// maxTicket is more than the text of the largest receipt's ticket.
	maxTicket = 62 << 10
	// ticketFormat goes into each key, so a process cannot misread the tickets of another format.
	ticketFormat = "weir ticket 1 "
)

var ticketEncoding = base64.RawURLEncoding.Strict()

type sealer struct {
	secret []byte
	scope  string // keeps apart the tickets of policies that have one secret
	salt   [saltSize]byte
	own    cipher.AEAD
	sealed atomic.Uint64 // the last counter
}

func randomKey() []byte {
	key := make([]byte, 32)
	_, _ = rand.Read(key) // it never fails
	return key
}

func newSealer(secret []byte, scope string) (_ *sealer, err error) {
	if len(secret) < minKeySize {
		return nil, fmt.Errorf("the key for tickets has %d bytes; give every replica the same one of at least %d, as from \"openssl rand -hex 32\"", len(secret), minKeySize)
	}
	s := &sealer{secret: slices.Clone(secret), scope: scope, salt: [saltSize]byte(randomKey())}
	s.own, err = s.cipherOf(s.salt)
	return s, err
}

// cipherOf returns the cipher of the process that has a salt.
func (s *sealer) cipherOf(salt [saltSize]byte) (cipher.AEAD, error) {
	key, err := hkdf.Key(sha256.New, s.secret, salt[:], ticketFormat+s.scope, 32)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCM(block)
}

var sealBuffers = sync.Pool{New: func() any { return new([]byte) }}

func (s *sealer) seal(r *receipt) string {
	room := sealBuffers.Get().(*[]byte)
	defer sealBuffers.Put(room)
	b := binary.BigEndian.AppendUint64(append((*room)[:0], s.salt[:]...), s.sealed.Add(1))
	b = slices.Grow(r.appendTo(b), s.own.Overhead())
	b = s.own.Seal(b[:headSize], b[headSize-nonceSize:headSize], b[headSize:], nil)
	*room = ticketEncoding.AppendEncode(b, b)
	return string((*room)[len(b):])
}

var errNotGenuine = fmt.Errorf("%w: it is damaged, or was sealed by another process or under another key; send it back just as it was given", ErrTicket)

// open returns the receipt in a ticket, as appendTo wrote it.
func (s *sealer) open(ticket string) (string, error) {
	if len(ticket) > maxTicket {
		return "", errNotGenuine
	}
	room := sealBuffers.Get().(*[]byte)
	defer sealBuffers.Put(room)
	b, err := ticketEncoding.AppendDecode((*room)[:0], []byte(ticket))
	if *room = b; err != nil || len(b) < headSize {
		return "", errNotGenuine
	}
	aead := s.own
	if salt := [saltSize]byte(b); salt != s.salt {
		if aead, err = s.cipherOf(salt); err != nil {
			return "", err
		}
	}
	if b, err = aead.Open(b[headSize:headSize], b[headSize-nonceSize:headSize], b[headSize:], nil); err != nil {
		return "", errNotGenuine
	}
	return string(b), nil
}
