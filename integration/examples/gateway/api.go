package main

import (
	"encoding/json"
	"fmt"
	"log"
	"net/http"
)

const maxTokens = 100_000

type gateway struct {
	tenants  map[string]tenant // by name
	upstream string
	limits   limits
}

// A question is the body of a request for a completion.
type question struct {
	Prompt    string `json:"prompt"`
	MaxTokens int64  `json:"max_tokens"`
}

// estimate is the longest answer, and a token for every four bytes of the prompt.
func (q question) estimate() int64 { return q.MaxTokens + int64(len(q.Prompt)+3)/4 }

func (g *gateway) routes() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /v1/completions", readQuestion(g.limits.middleware(http.HandlerFunc(g.complete))))
	mux.HandleFunc("GET /usage", g.usage)
	return g.authenticate(mux)
}

// readQuestion puts a request's body in its call.
func readQuestion(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		q := &callOf(r.Context()).question
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<20)).Decode(q); err != nil || q.MaxTokens < 1 || q.MaxTokens > maxTokens {
			http.Error(w, fmt.Sprintf(`send at most 1 MiB of JSON with "prompt", and "max_tokens" from 1 to %d`, maxTokens), http.StatusBadRequest)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func (g *gateway) complete(w http.ResponseWriter, r *http.Request) {
	used := relay(r.Context(), w, g.upstream, callOf(r.Context()).question)
	if err := g.limits.Settle(r.Context(), "tokens", used); err != nil {
		log.Print(err)
	}
}

func (g *gateway) usage(w http.ResponseWriter, r *http.Request) {
	usage, err := g.limits.Usage(r.Context(), attributes(r.Context()))
	if err != nil {
		log.Print(err)
		http.Error(w, "the usage is not available", http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(usage)
}
