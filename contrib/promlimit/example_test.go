package promlimit_test

import (
	"log"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/promlimit"
	"github.com/weir/weir/monitor"
)

func ExampleNewCollector() {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(100, time.Minute, 100)}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	m, err := monitor.New(limiter, monitor.Config{Name: "api"})
	if err != nil {
		log.Fatal(err)
	}

	// Make calls through m, and serve its figures.
	prometheus.MustRegister(promlimit.NewCollector(m))
	http.Handle("/metrics", promhttp.Handler())
	// Output:
}
