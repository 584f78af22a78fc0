package apitest

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func TestJoinKeyFormat(t *testing.T) {
	require.Empty(t, weir.JoinKey())
	require.Equal(t, "0:,", weir.JoinKey(""))
	require.Equal(t, "4:acme,6:/login,", weir.JoinKey("acme", "/login"))
	long := strings.Repeat("é", 500)
	require.Equal(t, "1000:"+long+",2:\x00\xff,", weir.JoinKey(long, "\x00\xff"))
}

// Tries every list of up to three parts made of the format's own bytes.
func TestJoinKeyNeverCollides(t *testing.T) {
	words := []string{"", "0:,", "1:a,", ",1:a"}
	for _, a := range "01:,a" {
		words = append(words, string(a))
		for _, b := range "01:,a" {
			words = append(words, string(a)+string(b))
		}
	}
	seen := map[string][]string{}
	var extend func(parts []string)
	extend = func(parts []string) {
		key := weir.JoinKey(parts...)
		if other, ok := seen[key]; ok {
			t.Fatalf("%q and %q both give %q", parts, other, key)
		}
		seen[key] = parts
		for i := 0; i < len(words) && len(parts) < 3; i++ {
			extend(append(parts[:len(parts):len(parts)], words[i]))
		}
	}
	extend(nil)
	require.Len(t, seen, 1+34+34*34+34*34*34)
}

func TestJoinKeyAllocatesOnce(t *testing.T) {
	var key string
	require.Equal(t, 1.0, testing.AllocsPerRun(100, func() { key = weir.JoinKey("a tenant", "a rather longer route", "GET") }))
	require.NotEmpty(t, key)
}
