package accesslog

import (
	"errors"
	"fmt"
	"strings"
	"sync"
)

// The formats that have no fixed templates.
const (
	formatJSON    = "JSON"
	formatCSV     = "CSV"
	formatW3C     = "W3C"
	formatConsole = "caddy-console"
	formatCustom  = "custom"
)

// A format is the templates of the lines that one server writes.
type format struct {
	name      string
	templates []*template
	// through names a field that a line must reach, as well as those that are wanted.
	through string

	ncsa       bool // its lines begin as Apache's, so a forwarded list may stand beside the address
	rawQuotes  bool // the server does not escape the quotes that a client sends
	lastResort bool // it is chosen only if no line fits another
}

// The templates of the formats. Alternatives are written <a|b>.
const (
	ncsaStart = `<$ip - $user|$host $ip - $user|$prefix $ip - $user|$host $ip $ident $user|$ip $ident $user|$ip $ident|$ip|` +
		`$remote_host - $user|$host $remote_host - $user> [$time]`
	common       = ncsaStart + ` "$request" $status $bytes`
	combined     = common + ` "$referer" "$user_agent"`
	combinedPlus = ncsaStart + ` "$request" <$status $bytes|"$status" $bytes|"$status" "$bytes"> "$referer" "$user_agent"< $more|>`
	combinedXFF  = combined + ` <"$x_forwarded_for"|"$x_forwarded_for" $more|$x_forwarded_for|` +
		`X-Forwarded-For="$x_forwarded_for"|X-Forwarded-For="$x_forwarded_for" $more>`
	ingressNginx = combined + ` $request_length $request_time [$proxy_upstream_name]< [$proxy_alternative_upstream_name]|>` +
		` $upstream_addr $upstream_response_length $upstream_response_time $upstream_status $req_id`
	traefik = combined + ` $request_count "$router" "$server_url" $duration`

	haproxyStart = `$ip:$port [$time] $frontend $backend/$server $timers`
	haproxyTCP   = haproxyStart + ` $bytes $termination_state $connections $queues`
	haproxyHTTP  = haproxyStart + ` $status $bytes $request_cookie $response_cookie $termination_state $connections $queues` +
		`<| {$captured} {$captured_response}| {$captured}> "$request"<| $more>`

	envoyStart = `[$time] "$request" $status $response_flags`
	envoyEnd   = ` $bytes_received $bytes $duration $upstream_service_time "$http_x_forwarded_for" "$user_agent" "$request_id" "$host" "$upstream_host"`
	istio      = envoyStart + ` $response_code_details $connection_termination_details "$upstream_transport_failure_reason"` +
		envoyEnd + ` $upstream_cluster $upstream_local_address $downstream_local_address $ip $requested_server_name $route_name`

	elb = `$time $elb $ip:$port $target $request_processing_time $target_processing_time $response_processing_time` +
		` $status $target_status_code $received_bytes $bytes "$request" "$user_agent" $ssl_cipher $ssl_protocol`
	alb = `$type ` + elb + ` $target_group_arn "$trace_id" "$host" "$chosen_cert_arn" $matched_rule_priority $request_creation_time`

	// AWS adds new fields at the end of a line.
	awsEnd = `<| $more>`
)

// formats returns the most particular first, since a line counts for the first that it fits.
var formats = sync.OnceValue(func() []*format {
	return []*format{
		{name: formatJSON},
		{name: formatCSV},
		{name: formatW3C},
		{name: "common", templates: expand(common), ncsa: true},
		{name: "combined", templates: expand(common + `< "$referer" "$user_agent"|>`), ncsa: true},
		{name: "ingress-nginx", templates: expand(ingressNginx), ncsa: true},
		{name: "traefik", templates: expand(traefik), ncsa: true},
		{name: "combined-xff", templates: expand(combinedXFF), ncsa: true},
		{name: "haproxy", templates: expand(haproxyHTTP), through: "status"},
		{name: "haproxy-tcp", templates: expand(haproxyTCP), through: "bytes"},
		{name: "envoy", templates: expand(envoyStart + envoyEnd), rawQuotes: true},
		{name: "istio", templates: expand(istio), rawQuotes: true},
		{name: "alb", templates: expand(alb + awsEnd)},
		{name: "elb", templates: expand(elb + awsEnd)},
		{name: formatConsole},
		{name: "combined+", templates: expand(combinedPlus), ncsa: true},
		{name: "common+", templates: expand(common + ` $more`), ncsa: true},
		{name: "bracketed", templates: expand(ncsaStart + `< "$request"|><| $more>`), ncsa: true, lastResort: true},
	}
})

// expand returns a template for every choice among the alternatives.
func expand(text string) (all []*template) {
	i := strings.LastIndexByte(text, '<')
	if i < 0 {
		return []*template{compile(text)}
	}
	choices, after, _ := strings.Cut(text[i+1:], ">")
	for choice := range strings.SplitSeq(choices, "|") {
		all = append(all, expand(text[:i]+choice+after)...)
	}
	return all
}

// candidates returns the formats that --format and --log-format leave.
func candidates(name, logFormat string) ([]*format, error) {
	switch {
	case name == "" && logFormat == "":
		return formats(), nil
	case name != "" && logFormat != "":
		return nil, errors.New("--format and --log-format both say what the format is; give one")
	case name == "":
		t, err := parseLogFormat(logFormat)
		return []*format{{name: formatCustom, templates: []*template{t}}}, err
	}
	var names []string
	for _, f := range formats() {
		if strings.EqualFold(f.name, name) {
			return []*format{f}, nil
		}
		names = append(names, strings.ToLower(f.name))
	}
	return nil, fmt.Errorf("--format is %q; use one of %s, or --log-format", name, strings.Join(names, ", "))
}
