package monitor

import (
	_ "embed"
	"encoding/json"
	"html/template"
	"net/http"
	"slices"
	"strings"
	"sync"
)

//go:embed page.html
var pageText string

var page = sync.OnceValue(func() *template.Template { return template.Must(template.New("").Parse(pageText)) })

// Handler serves the monitors' snapshots at any path, to GET and HEAD. It gives
// a page that needs no script and loads nothing, or {"limiters": [...]} if the
// query has format=json or the Accept header begins with application/json.
// Nil monitors are left out.
//
// It changes nothing, but it shows keys and checks no credentials: serve it on
// loopback or behind authentication.
func Handler(monitors ...*Monitor) http.Handler {
	monitors = slices.DeleteFunc(slices.Clone(monitors), func(m *Monitor) bool { return m == nil })
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h := w.Header()
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			h.Set("Allow", "GET, HEAD")
			http.Error(w, "this page is read-only; use GET", http.StatusMethodNotAllowed)
			return
		}
		format := r.URL.Query().Get("format")
		if format != "" && format != "json" && format != "html" {
			http.Error(w, "unknown format; use json or html", http.StatusBadRequest)
			return
		}
		snapshots := make([]Snapshot, len(monitors))
		for i, m := range monitors {
			snapshots[i] = m.Snapshot()
		}
		h.Set("Cache-Control", "no-store")
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'")

		// Writing fails only if the client has gone.
		if format == "json" || format == "" && strings.HasPrefix(r.Header.Get("Accept"), "application/json") {
			h.Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(map[string][]Snapshot{"limiters": snapshots})
			return
		}
		h.Set("Content-Type", "text/html; charset=utf-8")
		_ = page().Execute(w, snapshots)
	})
}
