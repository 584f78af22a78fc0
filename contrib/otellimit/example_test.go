package otellimit_test

import (
	"log"
	"time"

	"go.opentelemetry.io/otel"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/otellimit"
	"github.com/weir/weir/monitor"
)

func ExampleRegister() {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(100, time.Minute, 100)}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	m, err := monitor.New(limiter, monitor.Config{Name: "api"})
	if err != nil {
		log.Fatal(err)
	}

	// Make calls through m; the provider's readers collect its figures.
	registration, err := otellimit.Register(otel.GetMeterProvider(), m)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = registration.Unregister() }()
	// Output:
}
