package kvlimit_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/fleet"
	"github.com/weir/weir/kvlimit"
	"github.com/weir/weir/weirtest"
)

func TestMiddlewareRefusesATypedNilCeiling(t *testing.T) {
	l, err := kvlimit.New(kvlimit.Config{})
	require.NoError(t, err)
	_, err = l.Middleware(kvlimit.MiddlewareConfig{Ceiling: (*fleet.Guard)(nil)})
	require.EqualError(t, err, "kvlimit: Ceiling is a nil *fleet.Guard; give a limiter, or leave the field unset")
}

func TestNewCloudflareStoreRefusesATypedNilClock(t *testing.T) {
	_, err := kvlimit.NewCloudflareStore(kvlimit.CloudflareConfig{
		AccountID: "a", NamespaceID: "n", Token: "t", BaseURL: "http://127.0.0.1", Clock: (*weirtest.Clock)(nil),
	})
	require.EqualError(t, err, "kvlimit: CloudflareConfig.Clock is a nil *weirtest.Clock; leave it unset to use the system's")
}
