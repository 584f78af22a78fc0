package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

const help = `Usage: weir-server [--policy FILE] [--envoy-config DIR] [flags]

Applies rate limits for gateways, and for services in any language. Give either
source of rules, or both. It reloads them when they change, and on SIGHUP.

  --policy FILE            limits for /v1 and /auth, and the store, in YAML or JSON
  --envoy-config DIR       envoyproxy/ratelimit's files, for gRPC and /json
  --no-save                if there is no store, do not save the counts in the user's
                           state directory; a restart then renews every quota
  --check                  check the files, and exit

  --http ADDR              default 127.0.0.1:8080
  --grpc ADDR              default 127.0.0.1:8081, if there is an --envoy-config
  --tls-cert FILE          serve both with TLS, with the certificates in this PEM file
  --tls-key FILE           and the key in this one

  --token-file FILE        a token that callers must send
  --admin-token-file FILE  the token for /v1/reset and /v1/block, which are off without
  --ticket-key-file FILE   the replicas' secret for tickets, which is required on Redis

  --headers STYLE          the quota's headers: ietf (default), ietf-12, legacy or none
  --version                print the version, and exit
`

// options is what the command line says.
type options struct {
	policyFile, envoyDir                     string
	httpAddr, grpcAddr                       string // the latter is empty if there is to be no gRPC
	tlsCert, tlsKey                          string
	tokenFile, adminTokenFile, ticketKeyFile string
	headers                                  httplimit.HeaderStyle
	noSave, check, version                   bool

	clock weir.Clock // only tests set it
}

func parseOptions(args []string) (*options, error) {
	o := &options{httpAddr: "127.0.0.1:8080"}
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	for name, to := range map[string]*string{
		"policy": &o.policyFile, "envoy-config": &o.envoyDir, "http": &o.httpAddr, "grpc": &o.grpcAddr, "tls-cert": &o.tlsCert, "tls-key": &o.tlsKey,
		"token-file": &o.tokenFile, "admin-token-file": &o.adminTokenFile, "ticket-key-file": &o.ticketKeyFile,
	} {
		// An unset shell variable must not turn off a token, or open every interface.
		flags.Func(name, "", func(value string) error {
			if *to = value; value == "" {
				return errors.New("it is empty; give a value, or leave the flag out")
			}
			return nil
		})
	}
	flags.TextVar(&o.headers, "headers", httplimit.HeadersIETF, "")
	flags.BoolVar(&o.noSave, "no-save", false, "")
	flags.BoolVar(&o.check, "check", false, "")
	flags.BoolVar(&o.version, "version", false, "")
	if err := flags.Parse(args); err != nil || o.version {
		return o, err
	}
	if o.envoyDir != "" && o.grpcAddr == "" {
		o.grpcAddr = "127.0.0.1:8081"
	}
	switch {
	case flags.NArg() > 0:
		return nil, fmt.Errorf("unexpected argument %q; give only flags", flags.Arg(0))
	case o.policyFile == "" && o.envoyDir == "":
		return nil, errors.New("there are no rules; give --policy, --envoy-config or both")
	case (o.tlsCert == "") != (o.tlsKey == ""):
		return nil, errors.New("TLS needs both --tls-cert and --tls-key; give the other too")
	}
	for _, addr := range []string{o.httpAddr, o.grpcAddr} {
		if _, _, err := net.SplitHostPort(addr); err != nil && addr != "" {
			return nil, fmt.Errorf("%q is not an address; write HOST:PORT, or :PORT for every interface", addr)
		}
	}
	return o, nil
}
