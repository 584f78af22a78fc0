package main

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"

	"github.com/weir/weir/cmd/weir-server/internal/configfile"
	"github.com/weir/weir/cmd/weir-server/internal/envoy"
	"github.com/weir/weir/policy"
)

// This file reads and checks the files that the command line names. It opens no store.

const (
	maxPolicyBytes = 64 << 20
	maxSecretBytes = 4096
	minTicketKey   = 16 // bytes, as package policy requires
)

// files is what all of them hold.
type files struct {
	policy    policy.Config // with no limits, it only gives Envoy's rules a store
	envoy     *envoy.Config // nil if there is none
	ticketKey []byte
	*credentials
}

// credentials are what callers and the server know each other by. Each may be missing.
type credentials struct {
	token, adminToken []byte
	certificate       *tls.Certificate
}

func (o *options) readFiles(logger *slog.Logger) (f files, err error) {
	if f.policy, err = o.readPolicy(); err != nil {
		return f, err
	}
	if f.envoy, err = o.readEnvoy(logger); err != nil {
		return f, err
	}
	if f.credentials, err = o.readCredentials(); err != nil {
		return f, err
	}
	f.ticketKey, err = readSecret(o.ticketKeyFile)
	// A file can be checked where the secrets are not to hand.
	isNeeded := f.policy.Store.Redis != "" && len(f.policy.Limits) > 0 && (!o.check || o.ticketKeyFile != "")
	if err == nil && isNeeded && len(f.ticketKey) < minTicketKey {
		err = fmt.Errorf("on Redis any replica settles a ticket, so all need one key of at least %d bytes; "+
			`make it with "openssl rand -hex 32", and name its file in --ticket-key-file`, minTicketKey)
	}
	return f, err
}

func (o *options) readPolicy() (c policy.Config, err error) {
	if o.policyFile == "" {
		return c, nil
	}
	if c, err = decodePolicy(o.policyFile); err != nil {
		return c, o.inPolicy(err)
	}
	if len(c.Limits) == 0 && o.envoyDir != "" {
		return c, o.inPolicy(envoy.CheckStore(c.Store))
	}
	return c, o.inPolicy(policy.IssuerConfig{}.Validate(c))
}

func decodePolicy(path string) (c policy.Config, _ error) {
	if strings.EqualFold(filepath.Ext(path), ".json") {
		return policy.ReadFile(path)
	}
	data, err := configfile.Read(path, maxPolicyBytes)
	if err != nil {
		return c, err
	}
	document, err := configfile.ParseYAML(data)
	if err == nil {
		err = document.Decode(&c)
	}
	return c, err
}

// inPolicy returns err, if there is one, as a mistake in the policy's file.
func (o *options) inPolicy(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %s", o.policyFile, strings.TrimPrefix(err.Error(), "policy: "))
}

func (o *options) readEnvoy(logger *slog.Logger) (*envoy.Config, error) {
	if o.envoyDir == "" {
		return nil, nil
	}
	c, err := envoy.Load(o.envoyDir)
	if err != nil {
		return nil, err
	}
	for _, warning := range c.Warnings {
		logger.Warn(warning)
	}
	return c, nil
}

func (o *options) readCredentials() (_ *credentials, err error) {
	c := new(credentials)
	if c.token, err = readToken(o.tokenFile); err != nil {
		return nil, err
	}
	if c.adminToken, err = readToken(o.adminTokenFile); err != nil {
		return nil, err
	}
	if c.token != nil && bytes.Equal(c.token, c.adminToken) {
		return nil, errors.New("the callers' token is the admin token too, so any caller could reset its limits; make another")
	}
	if o.tlsCert != "" {
		certificate, err := tls.LoadX509KeyPair(o.tlsCert, o.tlsKey)
		if err != nil {
			return nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
		}
		c.certificate = &certificate
	}
	return c, nil
}

// readSecret returns what a file has between the spaces and line ends, or nil if there is no path.
func readSecret(path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	data, err := configfile.Read(path, maxSecretBytes)
	if data = bytes.Trim(data, " \t\r\n\ufeff"); err == nil && len(data) == 0 {
		return nil, fmt.Errorf(`%s is empty; fill it with "openssl rand -hex 32"`, path)
	}
	return data, err
}

func readToken(path string) ([]byte, error) {
	token, err := readSecret(path)
	if bytes.ContainsFunc(token, func(r rune) bool { return r < ' ' || r > '~' }) {
		return nil, fmt.Errorf("%s cannot be sent in a header; write the token as one line of ASCII, and save it as UTF-8", path)
	}
	return token, err
}
