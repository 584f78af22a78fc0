package kvlimit_test

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/kvlimit"
	"github.com/weir/weir/weirtest"
)

const (
	cfToken  = "s3cret-T0ken_value"
	cfValues = "/accounts/acct/storage/kv/namespaces/ns/values/"
)

// cfConfig is where every test gets its config, so that none has the default BaseURL.
func cfConfig(baseURL string) kvlimit.CloudflareConfig {
	return kvlimit.CloudflareConfig{BaseURL: baseURL, AccountID: "acct", NamespaceID: "ns", Token: cfToken}
}

// A cfRig is a store in front of a handler on loopback.
type cfRig struct {
	*kvlimit.CloudflareStore
	clock weirtest.Clock
	calls atomic.Int64 // requests that arrived
}

func newCFRig(t *testing.T, c kvlimit.CloudflareConfig, handler http.HandlerFunc) *cfRig {
	t.Helper()
	rig := new(cfRig)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		rig.calls.Add(1)
		handler(w, r)
	}))
	t.Cleanup(server.Close)
	config := cfConfig(server.URL + "/")
	config.Clock, config.Client, config.CallsPer5Minutes = &rig.clock, c.Client, c.CallsPer5Minutes
	config.Timeout = cmp.Or(c.Timeout, time.Minute)
	var err error
	rig.CloudflareStore, err = kvlimit.NewCloudflareStore(config)
	require.NoError(t, err)
	return rig
}

func (r *cfRig) get(t *testing.T, key string) error {
	_, _, err := r.Get(t.Context(), key)
	return err
}

func (r *cfRig) put(t *testing.T, key string) error { return r.Put(t.Context(), key, "1", time.Hour) }

// cfRefusal is an error reply whose message repeats the token.
func cfRefusal(code int) string {
	return fmt.Sprintf(`{"success":false,"errors":[{"code":%d,"message":"for %s"}],"result":null}`, code, cfToken)
}

// cfAnswer gives every request one reply; header is names and values in turn.
func cfAnswer(status int, body string, header ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

// A cfStaleKV is a namespace whose reads see no write until it propagates.
type cfStaleKV struct {
	mu               sync.Mutex
	written, visible map[string]string
}

func newCFStaleKV() *cfStaleKV { return &cfStaleKV{written: map[string]string{}} }

func (kv *cfStaleKV) propagate() {
	kv.mu.Lock()
	defer kv.mu.Unlock()
	kv.visible = maps.Clone(kv.written)
}

func (kv *cfStaleKV) serve(w http.ResponseWriter, r *http.Request) {
	kv.mu.Lock()
	defer kv.mu.Unlock()
	key := strings.TrimPrefix(r.URL.Path, cfValues)
	if r.Method == http.MethodPut {
		value, _ := io.ReadAll(r.Body)
		kv.written[key] = string(value)
		cfAnswer(200, `{"success":true}`)(w, r)
	} else if value, ok := kv.visible[key]; ok {
		cfAnswer(200, value, "Content-Type", "application/octet-stream")(w, r)
	} else {
		cfAnswer(404, cfRefusal(10009))(w, r)
	}
}

// A cfTransport answers in memory, for tests under synctest.
type cfTransport http.HandlerFunc

func (f cfTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	f(w, r)
	if err := r.Context().Err(); err != nil {
		return nil, err
	}
	return w.Result(), nil
}

func newCFInMemory(t *testing.T, handler http.HandlerFunc) *kvlimit.CloudflareStore {
	config := cfConfig("http://127.0.0.1")
	config.Client = &http.Client{Transport: cfTransport(handler)}
	store, err := kvlimit.NewCloudflareStore(config)
	require.NoError(t, err)
	return store
}

func cfError(t *testing.T, err error) *kvlimit.CloudflareError {
	t.Helper()
	var e *kvlimit.CloudflareError
	require.ErrorAs(t, err, &e)
	return e
}
