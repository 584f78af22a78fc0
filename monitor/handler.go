package monitor

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"html/template"
	"net/http"
	"slices"
	"strings"
	"sync"
)

//go:embed page.html
var pageText string

var page = sync.OnceValue(func() *template.Template { return template.Must(template.New("").Parse(pageText)) })

const (
	maxLookupKey = 16 << 10
	maxFormBytes = 64 << 10 // enough for such a key, percent-encoded
)

// pageData is what the page and its JSON show.
type pageData struct {
	Limiters []Snapshot  `json:"limiters"`
	Lookup   []keyReport `json:"lookup,omitempty"`
}

// Handler serves the monitors' snapshots at any path, to GET and HEAD. It gives
// a page that needs no script and loads nothing, or {"limiters": [...]} if the
// query has format=json or the Accept header begins with application/json.
// Nil monitors are left out.
//
// It also looks up a key of at most 16 KiB, given as "key" in a POSTed form or in the query.
// For each monitor it then gives the key's [Monitor.KeyName], recent denials and usage. A
// recently denied key such as "X-Api-Key=token" is also found by the token alone.
//
// It changes nothing, but it shows clients' addresses and checks no credentials: serve it on
// loopback or behind authentication.
//
// In JSON the lookup is a list, "lookup", with the limiter, key, denials, and usage or
// error. Each entry of usage has rule, limit, used, remaining, reason, retry_after and
// reset_after in seconds, and fallback if the backend was down. A lookup waits up to 2 s
// for a backend.
func Handler(monitors ...*Monitor) http.Handler {
	return handler(slices.DeleteFunc(slices.Clone(monitors), func(m *Monitor) bool { return m == nil }))
}

type handler []*Monitor

func (monitors handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	key, hasKey, err := keyToLookUp(w, r)
	format := r.URL.Query().Get("format")
	switch {
	case err != nil:
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	case r.Method != http.MethodGet && r.Method != http.MethodHead && (r.Method != http.MethodPost || !hasKey):
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "this page is read-only; use GET, or POST a form with a key to look up", http.StatusMethodNotAllowed)
		return
	case format != "" && format != "json" && format != "html":
		http.Error(w, "unknown format; use json or html", http.StatusBadRequest)
		return
	}
	data := pageData{Limiters: make([]Snapshot, len(monitors))}
	for i, m := range monitors {
		data.Limiters[i] = m.Snapshot()
		if hasKey {
			data.Lookup = append(data.Lookup, m.lookUp(r.Context(), key))
		}
	}
	data.write(w, format == "json" || format == "" && strings.HasPrefix(r.Header.Get("Accept"), "application/json"))
}

// keyToLookUp returns the key in r's form or query. Its errors quote nothing of either.
func keyToLookUp(w http.ResponseWriter, r *http.Request) (key string, ok bool, err error) {
	r = r.WithContext(r.Context()) // a copy, since a handler must not change its request
	r.Body = http.MaxBytesReader(w, r.Body, maxFormBytes)
	if r.ParseForm() != nil {
		return "", false, fmt.Errorf("the query or form cannot be read; percent-encode it, in at most %d bytes", maxFormBytes)
	}
	switch keys := r.Form["key"]; {
	case len(keys) == 0:
		return "", false, nil
	case len(keys) > 1:
		return "", false, errors.New("there are several keys; look up one at a time")
	case len(keys[0]) > maxLookupKey:
		return "", false, fmt.Errorf("the key has %d bytes; the most is %d", len(keys[0]), maxLookupKey)
	case r.PostForm.Has("key"): // which was probably pasted
		return strings.TrimSpace(keys[0]), true, nil
	default:
		return keys[0], true, nil
	}
}

func (data pageData) write(w http.ResponseWriter, asJSON bool) {
	h := w.Header()
	h.Set("Cache-Control", "no-store")
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'")

	// Writing fails only if the client has gone.
	if asJSON {
		h.Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(data)
		return
	}
	h.Set("Content-Type", "text/html; charset=utf-8")
	_ = page().Execute(w, data)
}
