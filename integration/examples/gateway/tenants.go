package main

import (
	"context"
	"crypto/subtle"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
)

type tenant struct{ Secret, Plan string }

func readTenants(file string) (tenants map[string]tenant, err error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(data, &tenants); err != nil {
		return nil, fmt.Errorf("reading %s: %w", file, err)
	}
	for name, t := range tenants {
		if name == "" || t.Secret == "" {
			return nil, fmt.Errorf("tenant %q lacks a name or a secret; give it both in %s", name, file)
		}
	}
	return tenants, nil
}

// A call is who asks, and what for. It travels in the request's context.
type call struct {
	tenant, plan string
	question
}

type callKey struct{}

func callOf(ctx context.Context) *call { return ctx.Value(callKey{}).(*call) }

func (g *gateway) authenticate(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name, secret, _ := r.BasicAuth()
		t, known := g.tenants[name]
		if !known || subtle.ConstantTimeCompare([]byte(secret), []byte(t.Secret)) == 0 {
			w.Header().Set("WWW-Authenticate", `Basic realm="gateway"`)
			http.Error(w, "give a tenant's name and secret", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callKey{}, &call{tenant: name, plan: t.Plan})))
	})
}
