package kvlimit_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/weir/weir/kvlimit"
)

func ExampleNewCloudflareStore() {
	// A stand-in for Cloudflare, in which every count is 5.
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "5")
	}))
	defer api.Close()

	store, err := kvlimit.NewCloudflareStore(kvlimit.CloudflareConfig{
		AccountID:   "your-account-id",
		NamespaceID: "your-namespace-id",
		Token:       "your-api-token",
		BaseURL:     api.URL, // leave this out to call Cloudflare
	})
	if err != nil {
		log.Fatal(err)
	}
	limiter, err := kvlimit.New(kvlimit.Config{Store: store})
	if err != nil {
		log.Fatal(err)
	}
	result, err := limiter.Check(context.Background(), "203.0.113.9", "curl/8.5.0")
	fmt.Println(result.Allowed, result.RetryAfterSeconds, err)
	// Output: false 60 <nil>
}
