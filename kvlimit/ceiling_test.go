package kvlimit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

// A form returns the status of a submission from an address and a User-Agent.
type form func(ip, ua string) int

func formOf(t *testing.T, l *Limiter, c MiddlewareConfig) form {
	c.IP = func(r *http.Request) (string, error) { return r.RemoteAddr, nil }
	limit, err := l.Middleware(c)
	require.NoError(t, err)
	handler := limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	return func(ip, ua string) int {
		r, w := httptest.NewRequest(http.MethodPost, "/", nil), httptest.NewRecorder()
		r.RemoteAddr = ip
		r.Header.Set("User-Agent", ua)
		handler.ServeHTTP(w, r)
		return w.Code
	}
}

// passes returns how many of 100 User-Agents at one address get through.
func (f form) passes(ip, prefix string) int {
	return together(100, func(i int) int { return f(ip, fmt.Sprint(prefix, i)) })[200]
}

func TestAnAddressCannotVaryItsAgentPastTheCeiling(t *testing.T) {
	stored := &mapStore{}
	for _, store := range []Store{nil, stored} {
		post, replies := serveForm(t, store, MiddlewareConfig{}), map[string]int{}
		for i := range 1000 {
			reply := post(fmt.Sprint(i))
			replies[fmt.Sprint(reply.status, " ", reply.retryAfter)]++
		}
		require.Equal(t, map[string]int{"202 ": 4, "429 60": 996}, replies, "at 1 a minute")
	}
	require.Equal(t, 8, stored.gets, "what the ceiling denies costs no call")
}

func TestTheCeilingFollowsTheLimitersLimitsAndClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, store := range []Store{nil, &mapStore{}} {
			clock := weirtest.NewClock(windowStart)
			l := limiterFor(t, Config{Store: store, Clock: clock})
			forms := []form{formOf(t, l, MiddlewareConfig{}), formOf(t, l, MiddlewareConfig{})}
			for minute, want := range []int{20, 20, 20, 20, 0, 0, 0, 0, 0, 0, 20} {
				require.Equal(t, want, forms[minute%2].passes(sampleIP, fmt.Sprint(minute, "/")), "minute %d", minute)
				clock.Advance(time.Minute)
			}
			require.Equal(t, 20, forms[0].passes(sampleIP, "last"))
			require.Equal(t, 200, forms[0]("203.0.113.10", "a"), "another address")
			require.Zero(t, waitOf(t, l, "a"), "Check has no ceiling")
		}
	})
}

func TestCloseStopsTheCeilingsSweeper(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock := weirtest.NewClock(windowStart)
		l := limiterFor(t, Config{Store: &mapStore{}, Clock: clock})
		post := formOf(t, l, MiddlewareConfig{})
		for _, left := range []int{0, 1} {
			require.Equal(t, 200, post(sampleIP, "a"))
			for range 2 { // a key must have been idle for a while
				clock.Advance(time.Hour)
				time.Sleep(time.Minute)
			}
			require.Equal(t, left, l.addresses.limiter.Len())
			require.NoError(t, l.Close())
		}
	})
}

func TestACeilingCountsIPv6ByNetwork(t *testing.T) {
	own, err := weir.New(weir.Config{Rules: []weir.Rule{weir.SlidingLog(30, time.Hour)}, SweepInterval: -1})
	require.NoError(t, err)
	for _, c := range []struct {
		config  MiddlewareConfig
		address string
		want    int
	}{
		{MiddlewareConfig{}, "2001:db8::%x", 20},
		{MiddlewareConfig{}, "2001:db8::%x:0/112", 20},
		{MiddlewareConfig{}, "2001:db8:0:%x::1", 100},
		{MiddlewareConfig{}, "::ffff:192.0.2.%d", 100},
		{MiddlewareConfig{Ceiling: own}, "2001:db8::%x", 30},
	} {
		post := formOf(t, limiterFor(t, Config{}), c.config)
		require.Equal(t, c.want, together(100, func(i int) int { return post(fmt.Sprintf(c.address, i), "a") })[200], c.address)
	}
}

func TestRetriesDoNotShutOutNeighbours(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, store := range []Store{nil, slowStore(nil)} {
			post := formOf(t, limiterFor(t, Config{Store: store}), MiddlewareConfig{})
			require.Equal(t, map[int]int{200: 15, 429: 285}, together(300, func(i int) int { return post(sampleIP, fmt.Sprint(i%3)) }))
			require.Equal(t, 5, post.passes(sampleIP, "neighbour"))
		}
		filledElsewhere := &mapStore{values: map[string]string{sampleMinuteKey: "5"}}
		post := formOf(t, limiterFor(t, Config{Store: filledElsewhere}), MiddlewareConfig{})
		require.Equal(t, 429, post(sampleIP, "a"))
		require.Equal(t, 20, post.passes(sampleIP, "neighbour"))
	})
}

func TestClientsPerAddress(t *testing.T) {
	for clients, want := range map[int]int{-1: 100, 1: 5, 10: 50, maxClientsPerAddress: 100} {
		post := formOf(t, limiterFor(t, Config{}), MiddlewareConfig{ClientsPerAddress: clients})
		require.Equal(t, want, post.passes(sampleIP, ""), clients)
	}
	_, err := limiterFor(t, Config{}).Middleware(MiddlewareConfig{ClientsPerAddress: maxClientsPerAddress + 1})
	require.ErrorContains(t, err, "ClientsPerAddress is 10001")
}

func TestFailOpenStillLimitsEachClientAndAddress(t *testing.T) {
	for _, failing := range []string{"get", "put"} {
		store := &mapStore{before: func(_ context.Context, op, _ string) error {
			if op == failing {
				return errors.New("broken")
			}
			return nil
		}}
		post := formOf(t, limiterFor(t, Config{Store: store}), MiddlewareConfig{FailOpen: true})
		require.Equal(t, map[int]int{200: 5, 429: 45}, together(50, func(int) int { return post(sampleIP, "a") }), failing)
		require.Equal(t, 15, post.passes(sampleIP, ""), failing)
	}
}
