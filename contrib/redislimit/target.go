package redislimit

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	neturl "net/url"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/valkey-io/valkey-go"
)

const (
	// valkey-go pings a connection that has been quiet for between one and two
	// pingGaps, and closes it if no answer comes within silenceLimit. So a dropped
	// connection is noticed within 2.5 s.
	pingGap      = 250 * time.Millisecond
	silenceLimit = 2 * time.Second
	// sentinelPingGap differs from pingGap, which tells the two dialers apart.
	sentinelPingGap = time.Second
	// sentinelDialGap spaces the dials of Sentinels. valkey-go redials them in a
	// tight loop for as long as they are down.
	sentinelDialGap = 100 * time.Millisecond
)

// A target is what a URL says about the server and how to connect to it.
type target struct {
	network string
	option  valkey.ClientOption
	prefix  string // of the keys that will be used
}

// errURL does not quote the URL, since any part of a malformed one may be a
// password.
var errURL = errors.New("redislimit: the URL or one of its options is not valid; use redis://[user:password@]host[:port][/db], " +
	"rediss://... or unix:///path, and percent-encode the password")

func parseURL(url string) (target, error) {
	u, err := neturl.Parse(url)
	if err != nil {
		return target{}, errURL
	}
	// An @ in the query or fragment means that an unescaped ? or # cut the
	// password short, and that its first part would be taken for the host.
	stray := strings.Contains(u.RawQuery+u.Fragment, "@")
	if stray || u.Opaque != "" || u.Scheme == "unix" && (u.Path == "" || u.Host != "") || u.Scheme != "unix" && u.Host == "" {
		return target{}, errURL
	}
	if u.Path == "/" {
		u.Path = ""
	}
	query := u.Query()
	if u.Scheme != "unix" {
		// ParseURL misreads an IPv6 host, and any addr, that has no port.
		u.Host = completed(u.Host, "")
		for i, address := range query["addr"] {
			query["addr"][i] = completed(address, u.Hostname())
		}
		u.RawQuery = query.Encode()
	}
	option, err := valkey.ParseURL(u.String())
	if err != nil {
		return target{}, errURL
	}
	option.DisableCache = true
	option.Dialer.KeepAlive = pingGap
	option.ConnWriteTimeout = silenceLimit
	// ParseURL has checked write_timeout, but applies it only to dialing.
	if d, _ := time.ParseDuration(query.Get("write_timeout")); d > 0 {
		option.ConnWriteTimeout = d
	}
	option.Sentinel.Dialer = net.Dialer{Timeout: cmp.Or(option.Dialer.Timeout, valkey.DefaultDialTimeout), KeepAlive: sentinelPingGap}
	option.Sentinel.Username, option.Sentinel.Password = query.Get("sentinel_username"), query.Get("sentinel_password")
	if u.Scheme == "unix" {
		return target{network: "unix", option: option}, nil
	}
	return target{network: "tcp", option: option}, nil
}

// completed returns an address as host:port, with usualHost or the usual port for a missing part.
func completed(address, usualHost string) string {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		host = strings.Trim(address, "[]")
	}
	return net.JoinHostPort(cmp.Or(host, usualHost), cmp.Or(port, "6379"))
}

func (t target) address() string { return t.option.InitAddress[0] }

// connect makes a client. It gives up when ctx ends.
func (t target) connect(ctx context.Context) (*dialedClient, error) {
	open := t.open
	if t.option.Sentinel.MasterSet != "" {
		open = t.openSentinel
	}
	client, err := open(ctx)
	if err == nil {
		return client, nil
	}
	var remedy string
	switch {
	case isServerError(err, "NOPERM") && strings.Contains(err.Error(), "'cluster"):
		remedy = "; the user must be able to list a Cluster's nodes, so add +cluster|slots +cluster|shards to its ACL"
	case isBadLogin(err) && t.option.Sentinel.MasterSet != "":
		remedy = "; give the primary's password before the @, and the Sentinels' as sentinel_password if it differs"
	}
	return nil, fmt.Errorf("connecting to %s: %w%s", t.address(), t.redact(err), remedy)
}

func isBadLogin(err error) bool {
	return isServerError(err, "NOAUTH") || isServerError(err, "WRONGPASS")
}

// openSentinel is open for Sentinels, which may be secured as the primary is, in
// their own way, or not at all. Under rediss://, no password is sent without TLS.
func (t target) openSentinel(ctx context.Context) (*dialedClient, error) {
	secured := t
	sentinel := &secured.option.Sentinel
	sentinel.TLSConfig = t.option.TLSConfig
	if sentinel.Username != "" || sentinel.Password != "" {
		return secured.open(ctx)
	}
	client, err := t.open(ctx)
	if err == nil || t.option.Password == "" && t.option.TLSConfig == nil {
		return client, err
	}
	sentinel.Username, sentinel.Password = t.option.Username, t.option.Password
	client, securedErr := secured.open(ctx)
	if securedErr == nil {
		return client, nil
	}
	// The first error is of use only if the Sentinels wanted neither.
	if isServerError(err, "NOAUTH") || securedErr.Error() == err.Error() {
		return nil, securedErr
	}
	return nil, fmt.Errorf("%w; with the Sentinels secured as the primary is: %s", err, t.redact(securedErr).Error())
}

func (t target) open(ctx context.Context) (*dialedClient, error) {
	sockets, hangUp := context.WithCancel(context.Background())
	defer context.AfterFunc(ctx, hangUp)()
	option := t.option
	option.InitAddress = slices.Clone(option.InitAddress)
	var sentinelDialed atomic.Bool
	option.DialCtxFn = func(ctx context.Context, address string, dialer *net.Dialer, config *tls.Config) (net.Conn, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(sockets, cancel)()
		if dialer.KeepAlive == sentinelPingGap && sentinelDialed.Swap(true) {
			sleep(ctx, sentinelDialGap)
		}
		dial := dialer.DialContext
		if config != nil {
			dial = (&tls.Dialer{NetDialer: dialer, Config: tlsFor(address, config)}).DialContext
		}
		conn, err := dial(ctx, t.network, address)
		if err != nil {
			return nil, err
		}
		return &socket{conn, context.AfterFunc(sockets, func() { _ = conn.Close() })}, nil
	}
	client, err := valkey.NewClient(option)
	if err != nil {
		hangUp()
		return nil, err
	}
	if err := t.checkClusterAccess(client); err != nil {
		hangUp()
		client.Close()
		return nil, err
	}
	return &dialedClient{client, hangUp}, nil
}

// checkClusterAccess returns the server's refusal if valkey-go took a Cluster for
// one server because the user may not list its nodes, and some keys are on other nodes.
func (t target) checkClusterAccess(client valkey.Client) error {
	if client.Mode() != valkey.ClientModeStandalone {
		return nil
	}
	// Every user may send HELLO. A server that does not know it gives no mode.
	hello, _ := client.Do(context.Background(), client.B().Hello().Build()).AsMap()
	field := hello["mode"]
	if mode, _ := field.ToString(); mode != "cluster" {
		return nil
	}
	moved := false
	for i := 0; i < 64 && !moved; i++ {
		key := t.prefix + ":" + strconv.Itoa(i)
		moved = isServerError(client.Do(context.Background(), client.B().Hget().Key(key).Field("s").Build()).Error(), "MOVED")
	}
	if !moved {
		return nil
	}
	for _, cmd := range []valkey.Completed{client.B().ClusterSlots().Build(), client.B().ClusterShards().Build()} {
		if err := client.Do(context.Background(), cmd).Error(); isServerError(err, "NOPERM") {
			return err
		}
	}
	return nil
}

// redact returns err without the passwords. A server quotes the arguments of a
// command that it does not know, or only their start if they are long.
func (t target) redact(err error) error {
	text := unquoted{err}.Error()
	for _, password := range []string{t.option.Password, t.option.Sentinel.Password} {
		if password != "" {
			text = strings.ReplaceAll(text, password, "xxxxx")
		}
	}
	// These two must stay recognisable even if the password is a letter of them.
	if text == err.Error() || isServerError(err, "NOSCRIPT") || isServerError(err, "CROSSSLOT") {
		return err
	}
	return errors.New(text)
}

// A dialedClient is a valkey-go client whose sockets can be closed from outside.
// valkey-go cannot be interrupted while it connects, and its Close misses a
// connection that is being opened.
type dialedClient struct {
	valkey.Client
	hangUp context.CancelFunc // closes every socket, and fails every dial
}

func (c *dialedClient) close() {
	time.AfterFunc(drainTime, c.hangUp)
	c.Close()
}

// A socket is a connection of a dialedClient.
type socket struct {
	net.Conn
	forget func() bool // releases what hangUp keeps for this socket
}

func (s *socket) Close() error {
	s.forget()
	return s.Conn.Close()
}
