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

func (f *clientFlags) define(flags *flag.FlagSet) {
	flags.Func("key", "", func(s string) error { f.keys = append(f.keys, s); return nil })
	flags.Func("trusted-proxy", "", func(s string) error {
		f.ip.TrustedProxies = append(f.ip.TrustedProxies, strings.Split(s, ",")...)
		return nil
	})
	flags.IntVar(&f.ip.IPv6Prefix, "ipv6-prefix", clientkey.IPv6Bits, "")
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
	case !clientkey.IsHeaderName(f.ip.Header):
		return fmt.Errorf("--client-ip-header is %q; write a header's name, such as X-Real-IP", f.ip.Header)
	case len(f.ip.TrustedProxies) == 0:
		return errors.New("--client-ip-header is read only from trusted proxies; add --trusted-proxy with their addresses")
	}
	return nil
}

// attributes returns the parts of the key, as a policy names them.
func (f *clientFlags) attributes() ([]string, error) {
	if len(f.keys) == 0 {
		return []string{"ip"}, nil
	}
	parts := strings.Split(f.keys[0], ",")
	if len(parts) > maxKeyParts {
		return nil, fmt.Errorf("--key has %d parts; use at most %d", len(parts), maxKeyParts)
	}
	for i, part := range parts {
		parts[i] = strings.ToLower(strings.TrimSpace(part))
		name, isHeader := strings.CutPrefix(parts[i], "header:")
		if isHeader && clientkey.IsHeaderName(name) || slices.Contains([]string{"ip", "path", "user-agent"}, parts[i]) {
			continue
		}
		return nil, fmt.Errorf("--key has the part %q; use ip, path, user-agent or header:NAME", part)
	}
	return parts, nil
}

// tellsClientsApart reports whether a part of a key says who asks, and not just what for or
// with which program.
func tellsClientsApart(part string) bool {
	return !slices.Contains([]string{"path", "user-agent", "header:user-agent", "header:host"}, part)
}
