package caddylimit

import (
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/weir/weir/internal/clientkey"
)

// A template is the text of a key, taken apart.
type template struct {
	texts        []string // one before each placeholder, and one after the last
	placeholders []placeholder
}

type placeholder struct {
	name   string // as in JSON, without the braces
	source source
	field  string // the name of the header, query parameter or cookie
}

// A source is where a placeholder's value comes from.
type source uint8

const (
	fromOther  source = iota // anything else that depends on the request
	fromGlobal               // the same for every request, as {env.NAME} is
	fromClient
	fromPeer
	fromPeerNetwork // as in {http.request.remote.host/24,48}
	fromHost
	fromPath
	fromCommon // anything else that many clients have alike, such as the method
	fromHeader
	fromQuery
	fromCookie
)

// parseTemplate has Caddy find the placeholders, so that escapes mean what they do elsewhere.
func parseTemplate(text string) (t template) {
	const gap = "\x00placeholder\x00"
	gapped, _ := caddy.NewEmptyReplacer().ReplaceFunc(text, func(name string, _ any) (any, error) { // isUnclosed finds what fails here
		t.placeholders = append(t.placeholders, parsePlaceholder(name))
		return gap, nil
	})
	t.texts = strings.Split(gapped, gap)
	return t
}

func parsePlaceholder(name string) placeholder {
	switch name {
	case "http.vars." + caddyhttp.ClientIPVarKey, caddyhttp.ClientIPVarKey:
		return placeholder{name: name, source: fromClient}
	case "http.request.remote.host", "http.request.remote": // whose port would make each connection a client
		return placeholder{name: name, source: fromPeer}
	case "http.request.host", "http.request.hostport":
		return placeholder{name: name, source: fromHost}
	case "http.request.uri.path", "http.request.orig_uri.path":
		return placeholder{name: name, source: fromPath}
	case "http.request.method", "http.request.orig_method", "http.request.uri", "http.request.orig_uri",
		"http.request.scheme", "http.request.port", "http.request.proto":
		return placeholder{name: name, source: fromCommon}
	}
	for prefix, source := range map[string]source{
		"http.request.remote.host/": fromPeerNetwork,
		"http.request.header.":      fromHeader,
		"http.request.uri.query.":   fromQuery,
		"http.request.cookie.":      fromCookie,
		"http.request.host.labels.": fromCommon,
		"file.":                     fromGlobal,
	} {
		if field, ok := strings.CutPrefix(name, prefix); ok {
			return placeholder{name, source, field}
		}
	}
	if _, known := caddy.NewReplacer().Get(name); known {
		return placeholder{name: name, source: fromGlobal}
	}
	return placeholder{name: name}
}

// isShared reports whether the template gives all requests one key.
func (t template) isShared() bool {
	return !slices.ContainsFunc(t.placeholders, func(p placeholder) bool { return p.source != fromGlobal })
}

func (p placeholder) isAddress() bool {
	return p.source == fromClient || p.source == fromPeer || p.source == fromPeerNetwork
}

// tellsClientsApart reports whether p says who asks, and not just what for or with which program.
func (p placeholder) tellsClientsApart() bool {
	isAgent := p.source == fromHeader && strings.EqualFold(p.field, "User-Agent")
	return !isAgent && !slices.Contains([]source{fromGlobal, fromHost, fromPath, fromCommon}, p.source)
}

// spell gives one form to the values of p that mean the same to a server.
func (p placeholder) spell(value string) string {
	switch {
	case p.source == fromHost:
		return clientkey.Host(value)
	case p.source == fromPath && value != "":
		return caddyhttp.CleanPath(value, true) // as the path matcher does
	case p.source == fromHeader:
		return clientkey.Speller(p.field)(value)
	}
	return value
}

// unescaped returns text without the braces that a backslash makes literal.
func unescaped(text string) string {
	return strings.ReplaceAll(strings.ReplaceAll(text, `\{`, ""), `\}`, "")
}

func hasPlaceholder(text string) bool { return strings.Contains(unescaped(text), "{") }

func isUnclosed(text string) bool {
	text = unescaped(text)
	return strings.LastIndex(text, "{") > strings.LastIndex(text, "}")
}
