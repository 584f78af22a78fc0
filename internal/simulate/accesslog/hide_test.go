package accesslog

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAnOutlineKeepsOnlyAddressesAndMarks(t *testing.T) {
	for text, want := range map[string]string{
		commonLine:                              `203.0.113.17 - - [* *] "* * *" * *`,
		`{"ip":"2001:db8::1","key":"secret"}`:   `{"*":"2001:db8::1","*":"*"}`,
		"fe80::1%secret,1.2.3.4:_secret;123456": "*,*;*",
	} {
		assert.Equal(t, want, outline(text))
	}
}
