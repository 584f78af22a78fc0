package caddylimit

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

const (
	adminTimeout = 5 * time.Second
	maxForm      = 64 << 10
)

// admin adds routes to Caddy's admin endpoint.
type admin struct{}

func (*admin) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.weir", New: func() caddy.Module { return new(admin) }}
}

func (*admin) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{
		{Pattern: "/weir/zones", Handler: caddy.AdminHandlerFunc(serveZones)},
		{Pattern: "/weir/zones/{zone}", Handler: caddy.AdminHandlerFunc(serveKey)},
	}
}

// runningZones returns the zones of the configuration in force, by name.
func runningZones() map[string]*sharedZone {
	if a, err := caddy.ActiveContext().AppIfConfigured(appID); err == nil {
		return a.(*app).zones
	}
	return nil
}

// serveZones serves each zone's counts and most-denied keys.
func serveZones(w http.ResponseWriter, r *http.Request) error {
	var monitors []*monitor.Monitor
	zones := runningZones()
	for _, name := range slices.Sorted(maps.Keys(zones)) {
		monitors = append(monitors, zones[name].store.policy.Monitors()...)
	}
	monitor.Handler(monitors...).ServeHTTP(w, r)
	return nil
}

type keyUsage struct {
	Zone   string      `json:"zone"`
	Key    string      `json:"key"`
	Banned bool        `json:"banned"`
	Rules  []ruleUsage `json:"rules"`
}

// The times are in seconds. Limit and Remaining are nil for a rule that is unlimited.
type ruleUsage struct {
	Rule       string  `json:"rule"`
	Limit      *int64  `json:"limit"`
	Remaining  *int64  `json:"remaining"`
	RetryAfter float64 `json:"retry_after"`
	ResetAfter float64 `json:"reset_after"`
}

func newRuleUsage(d weir.Decision) ruleUsage {
	u := ruleUsage{Rule: d.Rule, RetryAfter: d.RetryAfter.Seconds(), ResetAfter: d.ResetAfter.Seconds()}
	if d.Limit != weir.Unlimited {
		u.Limit, u.Remaining = &d.Limit, &d.Remaining
	}
	return u
}

// parameters returns the form in r's body, or else its query. Caddy logs the query, so that is
// no place for a credential.
func parameters(w http.ResponseWriter, r *http.Request) (_ url.Values, inBody bool, _ error) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxForm))
	if err == nil && len(body) == 0 {
		return r.URL.Query(), false, nil
	}
	form, malformed := url.ParseQuery(string(body))
	if err != nil || malformed != nil {
		return nil, true, fmt.Errorf("the form cannot be read; percent-encode it, in at most %d bytes", maxForm)
	}
	return form, true, nil
}

// serveKey serves one key's usage, after resetting it if the method is DELETE.
func serveKey(w http.ResponseWriter, r *http.Request) error {
	name, zones := r.PathValue("zone"), runningZones()
	z := zones[name]
	query, inBody, err := parameters(w, r)
	switch {
	case err != nil:
		return caddy.APIError{HTTPStatus: http.StatusBadRequest, Err: err}
	case r.Method != http.MethodGet && r.Method != http.MethodDelete && (r.Method != http.MethodPost || !inBody):
		w.Header().Set("Allow", "GET, DELETE")
		return caddy.APIError{HTTPStatus: http.StatusMethodNotAllowed, Err: errors.New("use GET to inspect a key, or DELETE to reset it")}
	case z == nil:
		return caddy.APIError{HTTPStatus: http.StatusNotFound, Err: fmt.Errorf("there is no zone %.100q; the zones are %q", name, slices.Sorted(maps.Keys(zones)))}
	case z.first.Share != "" && (!query.Has("key") || query.Has("client")):
		return caddy.APIError{HTTPStatus: http.StatusBadRequest, Err: errors.New("no address joins a share; give just its key, as in ?key=acme, or ?key= for requests that have none")}
	case !query.Has("key") && query.Get("client") == "":
		return caddy.APIError{HTTPStatus: http.StatusBadRequest, Err: errors.New("there is no key; add one, as in ?key=192.0.2.1, or ?client=192.0.2.1 for a client that sent none")}
	}
	ctx, cancel := context.WithTimeout(r.Context(), adminTimeout)
	defer cancel()
	answer := keyUsage{Zone: name, Key: newKeyMaker(z.first, nil).typed(query.Get("key"), query.Get("client"))}
	claims, err := z.store.policy.AppendClaims(nil, name, answer.Key, query.Get("plan"), 0)
	if err != nil {
		return err
	}
	unanswered := errors.New("no answer came from Redis, which has the key's usage; the log says why")
	if r.Method == http.MethodDelete {
		unanswered = fmt.Errorf("the reset holds here, and is sent later if it has not arrived, but %w", unanswered)
		for _, c := range claims {
			if err := monitorOf(c).ResetContext(ctx, answer.Key); err != nil {
				return caddy.APIError{HTTPStatus: http.StatusBadGateway, Err: err}
			}
		}
	}
	for _, c := range claims {
		usage, err := monitorOf(c).UsageContext(ctx, answer.Key)
		if err == nil && usage[0].Fallback {
			err = unanswered
		}
		if err != nil {
			return caddy.APIError{HTTPStatus: http.StatusBadGateway, Err: err}
		}
		for _, d := range usage {
			answer.Banned = answer.Banned || d.Reason == weir.ReasonBlocked
			answer.Rules = append(answer.Rules, newRuleUsage(d))
		}
	}
	w.Header().Set("Content-Type", "application/json")
	return json.NewEncoder(w).Encode(answer)
}
