package redislimit

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/calendar"
)

// This file and lua/layout1.lua bring over what earlier releases stored, when a key is first
// used. Where one script call can reach both of a key's names, that call does it all. Elsewhere
// the script asks for the old key, which is read by a second call and sent with a third.
// search.go decides whether old names are sent at all.

// maxPlainKey is the longest key whose text layout 1 put in its name.
const maxPlainKey = 128

// layout1Name returns the name under which layout 1 stored a key.
func layout1Name(prefix, key string) string {
	var room [256]byte
	return string(appendLayout1Name(room[:0], prefix, key))
}

func appendLayout1Name(b []byte, prefix, key string) []byte {
	b = append(append(b, prefix...), ':')
	if len(key) > maxPlainKey {
		sum := sha256.Sum256([]byte(key))
		return append(hex.AppendEncode(b, sum[:]), ":##"...)
	}
	return hex.AppendEncode(append(append(b, key...), ':'), []byte{byte(len(key))})
}

// oldKeys says where a limiter's keys were stored in layout 1.
type oldKeys struct {
	isIgnored    bool
	sharedPrefix string      // Config.MigrateFrom
	areElsewhere atomic.Bool // one script call cannot reach both names of a key
	verdicts     survey[verdict]
	areGone      atomic.Bool // the verdict is none
}

func (o *oldKeys) init(c Config, areElsewhere bool) {
	o.isIgnored, o.sharedPrefix = c.DisableMigration, c.MigrateFrom
	o.areElsewhere.Store(areElsewhere)
	o.verdicts.publish(unasked, 0)
}

// An oldKey is what a request knows of its key in layout 1.
type oldKey struct {
	place      byte
	isHeldBack bool // its place is oldElsewhere only until there is a verdict
	name       string
	exported   string
}

// The places of an oldKey.
const (
	oldNowhere   = iota
	oldInKeys    // the script may read it, by its name
	oldElsewhere // the script must ask for it
	oldInData    // it has been exported
)

// find returns the oldKey of a key, for a limiter with that prefix.
func (o *oldKeys) find(prefix, key string) oldKey {
	if o.isIgnored || o.areGone.Load() {
		return oldKey{}
	}
	return oldKey{place: o.place(), name: layout1Name(cmp.Or(o.sharedPrefix, prefix), key)}
}

// place returns where the script finds an old key whose name may be sent.
func (o *oldKeys) place() byte {
	if o.areElsewhere.Load() {
		return oldElsewhere
	}
	return oldInKeys
}

// isSought reports whether the old key has yet to be read.
func (k *oldKey) isSought() bool { return k.place == oldInKeys || k.place == oldElsewhere }

// obey makes a request that seeks its old key follow a verdict.
func (r *request) obey(v verdict) {
	switch {
	case v < presumedNone:
		r.old.place, r.old.isHeldBack = oldElsewhere, true
	case v != perhapsSome:
		r.old = oldKey{}
	case r.old.isHeldBack:
		r.old.place, r.old.isHeldBack = r.from.old.place(), false
	}
}

// describe packs how the script finds the record of a rule that follows some earlier ones: a
// flag for a shared prefix, and then each way in which the rule may have been stored.
func (o *oldKeys) describe(r weir.Rule, earlier []weir.Rule) string {
	twins := 0
	for _, e := range earlier {
		if e == r {
			twins++
		}
	}
	b := appendIdentity(appendFlag(nil, o.sharedPrefix != ""), r, twins)
	// Text such as "1000/day", which now gives a quota, gave a bucket.
	isDayOrWeek := r.Period == calendar.Day || r.Period == calendar.Week
	if r.Algorithm == weir.AlgorithmCalendar && isDayOrWeek && r.Zone == "" ||
		r.Algorithm == weir.AlgorithmFixedWindow && !isDayOrWeek && r.Period > calendar.Day {
		b = appendIdentity(b, weir.TokenBucket(r.Limit, r.Period, r.Limit).Named(r.Name), twins)
	}
	return string(b)
}

// withEarlier adds to a description the ways of a rule that SetRules has replaced. It keeps
// the first few that the limiter had, which are those that it had before the upgrade.
func withEarlier(description, earlier string) string {
	const identitySize, most = 7 + 6 + len(shape{}), 4
	return description + earlier[max(1, len(earlier)-most*identitySize):]
}

// appendIdentity packs the two digests by which layout 1 knew a rule, and its shape. Twins is
// how many identical rules come before it.
func appendIdentity(b []byte, r weir.Rule, twins int) []byte {
	var id [7]byte
	var family [6]byte
	name, window, shape := r.Name, r.Period, shapeOf(r)
	if r.Algorithm == weir.AlgorithmCalendar {
		zone, _ := calendar.Load(r.Zone) // the rule is valid
		name = zone.String() + " " + name
	}
	if isBucket(r) {
		window = 0
	}
	digest(id[:], fmt.Sprintf("%d %d %d %d %d %s", r.Algorithm, r.Limit, r.Period, r.Burst, twins, name))
	if r.Name != "" {
		digest(family[:], fmt.Sprintf("%d %d %s", r.Algorithm, window, name))
	}
	return slices.Concat(b, id[:], family[:], shape[:])
}

// exchange sends requests in one script call, and fills in their answers. It makes further
// calls if they need what layout 1 holds on another server.
func (h *hub) exchange(ctx context.Context, requests []request) error {
	if err := prepare(ctx, requests); err != nil {
		return err
	}
	err := h.attempt(ctx, requests)
	for err == nil && anyOf(requests, func(r *request) bool { return r.needsOld }) {
		err = h.retryWithOldData(ctx, requests)
	}
	return err
}

// attempt has the script run requests once.
func (h *hub) attempt(ctx context.Context, requests []request) error {
	err := h.queue.do(ctx, requests)
	if err != nil {
		err = h.retryWithoutOldKeys(ctx, requests, err)
	}
	return err
}

// retryWithoutOldKeys sends requests again with their new names alone, if the server refused
// to run them with the old ones too. A Cluster does so for names in different slots, and while it
// moves a slot.
func (h *hub) retryWithoutOldKeys(ctx context.Context, requests []request, refusal error) error {
	crossed, retry := isServerError(refusal, "CROSSSLOT"), false
	if !crossed && !isServerError(refusal, "TRYAGAIN") {
		return refusal
	}
	for i := range requests {
		if r := &requests[i]; r.old.place == oldInKeys {
			r.old.place, retry = oldElsewhere, true
			if crossed && (len(requests) == 1 || r.from.old.sharedPrefix != "") {
				r.from.old.areElsewhere.Store(true)
			}
		}
	}
	if !retry {
		return refusal
	}
	return h.queue.do(ctx, requests)
}

// retryWithOldData reads the old keys that the script asked for and cannot reach, and sends
// their requests again. A joint take has charged nothing, so all of it is sent again.
func (h *hub) retryWithOldData(ctx context.Context, requests []request) error {
	var exports, again []request
	for i := range requests {
		r := &requests[i]
		if r.needsOld && r.old.isHeldBack {
			v, err := r.from.awaitVerdict(ctx)
			if err != nil {
				return err
			}
			r.obey(v)
		}
		if r.needsOld && r.old.place == oldElsewhere {
			exports = append(exports, request{from: r.from, key: r.old.name, rules: r.rules, op: opExport})
		}
	}
	if err := h.apart(ctx, exports); err != nil {
		return err
	}
	var places []int
	for i, r := range requests {
		if !r.needsOld && r.op != opTake {
			continue
		}
		if r.needsOld && r.old.place == oldElsewhere {
			r.old.place, r.old.exported, exports = oldInData, exports[0].old.exported, exports[1:]
			if r.old.exported == "" {
				r.old.place = oldNowhere
			}
		}
		r.needsOld = false
		again, places = append(again, r), append(places, i)
	}
	err := h.attempt(ctx, again)
	for j, i := range places {
		requests[i] = again[j]
	}
	return err
}
