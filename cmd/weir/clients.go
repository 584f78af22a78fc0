package main

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"

	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/clientkey"
)

const maxKeyParts = 8

// clientFlags are the flags that tell one client from another.
type clientFlags struct {
	keys []string
	ip   httplimit.IPConfig
}

// clients is the parsed form of clientFlags.
type clients struct {
	key       httplimit.KeyFunc
	addresses *httplimit.IPResolver // gives whole addresses, not IPv6 networks
	shared    bool                  // the key has no part that tells clients apart
}

func (f *clientFlags) define(flags *flag.FlagSet) {
	flags.Func("key", "", func(s string) error { f.keys = append(f.keys, s); return nil })
	flags.Func("trusted-proxy", "", func(s string) error {
		f.ip.TrustedProxies = append(f.ip.TrustedProxies, strings.Split(s, ",")...)
		return nil
	})
	flags.IntVar(&f.ip.IPv6Prefix, "ipv6-prefix", clientkey.IPv6Bits, "")
}

func (f *clientFlags) parse() (c clients, err error) {
	if err = f.validate(); err != nil {
		return c, err
	}
	whole := f.ip
	whole.IPv6Prefix = 128
	if c.addresses, err = httplimit.NewIPResolver(whole); err != nil {
		return c, err
	}
	if c.key, err = httplimit.ClientIP(f.ip); err != nil || len(f.keys) == 0 {
		return c, err
	}
	c.key, c.shared, err = parseKey(f.keys[0], c.key)
	return c, err
}

// validate checks the flags here so that an error names a flag. httplimit's
// errors name a config field.
func (f *clientFlags) validate() error {
	for _, proxy := range f.ip.TrustedProxies {
		_, err := httplimit.NewIPResolver(httplimit.IPConfig{TrustedProxies: []string{proxy}})
		if err != nil || strings.TrimSpace(proxy) == "unix" { // the proxy listens on TCP alone
			return fmt.Errorf("--trusted-proxy has %q; write an address, or a network such as 10.0.0.0/8", proxy)
		}
	}
	switch {
	case len(f.keys) > 1:
		return errors.New("--key is given twice, but all rules share one key; to combine parts, write --key ip,path")
	case f.ip.IPv6Prefix < 1 || f.ip.IPv6Prefix > 128:
		return fmt.Errorf("--ipv6-prefix is %d; use 1 to 128", f.ip.IPv6Prefix)
	case f.ip.Header == "":
	case !isHeaderName(f.ip.Header):
		return fmt.Errorf("--client-ip-header is %q; write a header's name, such as X-Real-IP", f.ip.Header)
	case len(f.ip.TrustedProxies) == 0:
		return errors.New("--client-ip-header is read only from trusted proxies; add --trusted-proxy with their addresses")
	}
	return nil
}

// parseKey also reports whether different clients get the same key, as they do from a path,
// a host or a user agent.
func parseKey(text string, ip httplimit.KeyFunc) (key httplimit.KeyFunc, shared bool, err error) {
	parts := strings.Split(text, ",")
	if len(parts) > maxKeyParts {
		return nil, false, fmt.Errorf("--key has %d parts; use at most %d", len(parts), maxKeyParts)
	}
	named := map[string]httplimit.KeyFunc{"ip": ip, "path": httplimit.Path, "user-agent": httplimit.UserAgent}
	keys := make([]httplimit.KeyFunc, len(parts))
	shared = true
	for i, part := range parts {
		lower := strings.ToLower(strings.TrimSpace(part))
		if name, ok := strings.CutPrefix(lower, "header:"); ok && isHeaderName(name) {
			keys[i] = httplimit.Header(name, ip)
		} else if keys[i] = named[lower]; keys[i] == nil {
			return nil, false, fmt.Errorf("--key has the part %q; use ip, path, user-agent or header:NAME", part)
		}
		shared = shared && slices.Contains([]string{"path", "user-agent", "header:user-agent", "header:host"}, lower)
	}
	if len(keys) == 1 {
		return keys[0], shared, nil
	}
	return httplimit.Join(keys...), shared, nil
}

func isHeaderName(s string) bool {
	_, err := httplimit.NewIPResolver(httplimit.IPConfig{Header: s})
	return s != "" && err == nil
}
