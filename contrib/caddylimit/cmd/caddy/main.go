// Caddy is the Caddy web server with its standard modules and weir's.
package main

import (
	_ "time/tzdata" // calendar rules need zones even where the system has none

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/weir/weir/contrib/caddylimit"
)

func main() { caddycmd.Main() }
