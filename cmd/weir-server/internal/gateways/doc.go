// Package gateways tests the weir-server binary behind real nginx, Traefik and Caddy, with the
// configurations that docs/server.md gives.
package gateways
