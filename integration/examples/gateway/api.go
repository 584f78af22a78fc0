package main

import (
	"crypto/subtle"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
)

const maxTokens = 100_000

// A question is the body of a request to /v1/complete.
type question struct {
	Prompt    string `json:"prompt"`
	MaxTokens int64  `json:"max_tokens"`
}

// estimate is the longest answer, and a token for every four bytes of the prompt.
func (q question) estimate() int64 { return q.MaxTokens + int64(len(q.Prompt)+3)/4 }

// echo stands in for the model. It repeats the prompt, and counts a word as a token.
func echo(q question) (text string, used int64) {
	words := strings.Fields(q.Prompt)
	answer := words[:min(len(words), int(q.MaxTokens))]
	return strings.Join(answer, " "), int64(len(words) + len(answer))
}

// api is what customers call.
func (g *gateway) api() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/complete", func(w http.ResponseWriter, r *http.Request) {
		name, secret, _ := r.BasicAuth()
		if c := g.customers[name]; c == nil || subtle.ConstantTimeCompare([]byte(secret), []byte(c.Secret)) == 0 {
			w.Header().Set("WWW-Authenticate", `Basic realm="gateway"`)
			http.Error(w, "give a customer's name and secret", http.StatusUnauthorized)
			return
		}
		var q question
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<20)).Decode(&q); err != nil || q.MaxTokens < 1 || q.MaxTokens > maxTokens {
			http.Error(w, fmt.Sprintf(`send at most 1 MiB of JSON with "prompt", and "max_tokens" from 1 to %d`, maxTokens), http.StatusBadRequest)
			return
		}
		g.spend(w, r, name, q.estimate(), func() int64 {
			text, used := echo(q)
			w.Header().Set("Content-Type", "text/plain; charset=utf-8")
			_, _ = fmt.Fprintln(w, text)
			return used
		})
	})
	return mux
}

// admin is what operators call. It checks no credentials.
func (g *gateway) admin() http.Handler {
	mux := http.NewServeMux()
	inspect := func(w http.ResponseWriter, r *http.Request) {
		name := r.PathValue("name")
		if g.customers[name] == nil {
			http.Error(w, fmt.Sprintf("there is no customer %q", name), http.StatusNotFound)
			return
		}
		if r.Method == http.MethodDelete {
			g.reset(name)
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(g.usage(name))
	}
	mux.HandleFunc("GET /usage/{name}", inspect)
	mux.HandleFunc("DELETE /usage/{name}", inspect)
	return mux
}
