package accesslog

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
)

const formatJSON, formatCSV, formatW3C, formatCustom = "JSON", "CSV", "W3C", "custom" // without fixed templates

// A format is the templates of the lines that one server writes.
type format struct {
	name      string
	through   string // a line must fit as far as the last field that is wanted, and this one
	templates []*template
}

const (
	ncsa = `<$ip - $user|$host $ip - $user|$prefix $ip - $user|$host $ip $ident $user|$ip $ident $user|$ip $ident|$ip|` +
		`$remote_host - $user|$host $remote_host - $user> [$time]`
	common   = ncsa + ` "$request" $status $bytes`
	combined = common + ` "$referer" "$user_agent"`
	haproxy  = `$ip:$port [$time] $frontend $backend/$server $timers`
	envoyEnd = ` $bytes_received $bytes $duration $upstream_service_time "$http_x_forwarded_for" "$user_agent" "$request_id" "$host" "$upstream_host"`
)

// formats returns the most particular first, since a line counts for the first that it fits.
var formats = sync.OnceValue(func() []*format {
	return []*format{
		{name: formatJSON}, {name: formatCSV}, {name: formatW3C},
		{"common", "", expand(common)},
		{"combined", "", expand(common + `< "$referer" "$user_agent"|>`)},
		{"ingress-nginx", "", expand(combined + ` $request_length $request_time [$proxy_upstream_name]< [$proxy_alternative_upstream_name]|>` +
			` $upstream_addr $upstream_response_length $upstream_response_time $upstream_status $req_id`)},
		{"traefik", "", expand(combined + ` $request_count "$router" "$server_url" $duration`)},
		{"combined-xff", "", expand(combined + ` <"$x_forwarded_for"|"$x_forwarded_for" $more|$x_forwarded_for|` +
			`X-Forwarded-For="$x_forwarded_for"|X-Forwarded-For="$x_forwarded_for" $more>`)},
		{"haproxy", "status", expand(haproxy + ` $status $bytes $request_cookie $response_cookie $termination_state $connections $queues` +
			`<| {$captured} {$captured_response}| {$captured}> "$request"<| $more>`)},
		{"haproxy-tcp", "bytes", expand(haproxy + ` $bytes $termination_state $connections $queues`)},
		{"envoy", "", expand(`[$time] "$request" $status $response_flags` + envoyEnd)},
		{"istio", "", expand(`[$time] "$request" $status $response_flags $response_code_details $connection_termination_details "$upstream_transport_failure_reason"` +
			envoyEnd + ` $upstream_cluster $upstream_local_address $downstream_local_address $ip $requested_server_name $route_name`)},
		{"alb", "", expand(`$type $time $elb $ip:$port $target $request_processing_time $target_processing_time $response_processing_time` +
			` $status $target_status_code $received_bytes $bytes "$request" "$user_agent" $ssl_cipher $ssl_protocol $target_group_arn` +
			` "$trace_id" "$host" "$chosen_cert_arn" $matched_rule_priority $request_creation_time<| $more>`)}, // AWS adds fields at the end
		{"combined+", "", expand(ncsa + ` "$request" <$status $bytes|"$status" $bytes|"$status" "$bytes"> "$referer" "$user_agent"< $more|>`)},
		{"common+", "", expand(common + ` $more`)},
		{"bracketed", "", expand(ncsa + `< "$request"|><| $more>`)}, // only if no line fits another
	}
})

// expand returns a template for every choice among the alternatives, which are written <a|b>.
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

// synonyms are names by which a user may ask for the same field of a template.
var synonyms = [][]string{
	{"ip", "remoteaddr", "remotehost"}, {"host", "vhost"}, {"user", "remoteuser"}, {"bytes", "size", "bodybytessent"}, {"time", "timelocal", "datetime"},
	{"referer", "referrer", "httpreferer"}, {"useragent", "httpuseragent"}, {"xforwardedfor", "httpxforwardedfor"},
}

// spaced matches the names of fields whose values may hold spaces.
var spaced = regexp.MustCompile(`^(user|remote_user|request|time_local|date time|prefix|more|http_.*|upstream_(addr|status|response_.*))$`)

// shapes say what some fields look like, so that other text is not taken for them.
var shapes = map[string]func(string) bool{
	"ip": isPeer, "remote_addr": isPeer, "port": isCount, "status": isCount, "bytes": isCount, "request_length": isCount, "request_count": isCount,
	"remote_host": regexp.MustCompile(`^([\w.-]+\.)?[\w-]*[a-zA-Z][\w-]*$`).MatchString,
	"ident":       func(s string) bool { return !strings.HasSuffix(s, ":") }, // as a syslog tag does
	"time":        func(s string) bool { return len(s) > 10 && (s[2] == '/' || s[4] == '-') },
	"prefix":      func(s string) bool { return !strings.Contains(s, ` "`) }, // or it would reach into what a client wrote
	"time_local":  hasSpace, "date time": hasSpace,
	"x_forwarded_for": func(s string) bool { return s == "" || s == "-" || !strings.Contains(s, `"`) && isAddress(s) },
}

func isPeer(s string) bool   { return isAddress(s) || s == "unix:" || s == "unix" }
func hasSpace(s string) bool { return strings.Contains(s, " ") }
func isCount(s string) bool  { return isNumeric(s, "+-") }

// directive matches log_format as nginx.conf has it, and piece each of the strings in its group.
var directive = regexp.MustCompile(`(?s)^\s*(?:log_format\s+\S+\s+)?(?:escape=\w+\s+)?('.*'\s*;?|".*"\s*;)\s*$`)
var piece = regexp.MustCompile(`'((?:[^'\\]|\\.)*)'[\s;]*|"((?:[^"\\]|\\.)*)"[\s;]*`)

// candidates returns the formats that --format and --log-format leave.
func candidates(name, text string) ([]*format, error) {
	switch {
	case name == "" && text == "":
		return formats(), nil
	case name != "" && text != "":
		return nil, errors.New("--format and --log-format both say what the format is; give one")
	case name == "" && (len(text) > 4096 || !variable.MatchString(text)):
		return nil, errors.New(`--log-format takes up to 4,096 bytes with nginx's variables in them; use single quotes, as in '$remote_addr [$time_local]'`)
	case name == "":
		if m := directive.FindStringSubmatch(text); m != nil {
			text = piece.ReplaceAllString(m[1], "$1$2")
		}
		text = strings.NewReplacer(`\t`, "\t", `\"`, `"`, `\'`, `'`, `\\`, `\`).Replace(text)
		return []*format{{formatCustom, "", []*template{compile(strings.TrimSpace(text))}}}, nil
	}
	var names []string
	for _, f := range formats() {
		if names = append(names, strings.ToLower(f.name)); strings.EqualFold(f.name, name) {
			return []*format{f}, nil
		}
	}
	return nil, fmt.Errorf("--format is %q; use one of %s, or --log-format", name, strings.Join(names, ", "))
}
