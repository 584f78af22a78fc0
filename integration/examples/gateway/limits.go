package main

import (
	"context"
	"net/http"
	"os"
	"strconv"

	"go.yaml.in/yaml/v3"

	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/policy"
)

// limits is the policy in a file. Its middleware charges a request's estimate, and releases it when
// it ends. The handler calls Settle with the real cost.
type limits struct {
	*policy.Policy
	file       string
	middleware func(http.Handler) http.Handler
}

func openLimits(file string) (l limits, err error) {
	c, err := readPolicy(file)
	if l.file = file; err == nil {
		l.Policy, err = policy.Open(c, policy.Options{Redis: redislimit.Connect})
	}
	if err == nil {
		l.middleware, err = l.Middleware(httplimit.Config{}, func(r *http.Request) (policy.Attributes, error) { return attributes(r.Context()), nil })
	}
	return l, err
}

func (l limits) reload() error {
	c, err := readPolicy(l.file)
	if err != nil {
		return err
	}
	return l.Reload(c)
}

func readPolicy(file string) (c policy.Config, err error) {
	data, err := os.ReadFile(file)
	if err == nil {
		err = yaml.Unmarshal(data, &c)
	}
	return c, err
}

func attributes(ctx context.Context) policy.Attributes {
	c := callOf(ctx)
	return policy.Attributes{"tenant": c.tenant, "plan": c.plan, "tokens": strconv.FormatInt(c.estimate(), 10)}
}
