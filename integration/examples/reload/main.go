// Reload is a rate-limited server that reads its rules from a YAML file, and
// reads them again on SIGHUP. A bad file changes nothing.
//
//	reload [-rules FILE] [-listen ADDR]
package main

import (
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func main() {
	path := flag.String("rules", "rules.yaml", "the file of rules")
	listen := flag.String("listen", "127.0.0.1:8080", "the address to listen on")
	flag.Parse()
	log.Fatal(serve(*path, *listen))
}

func serve(path, listen string) error {
	rules, err := readRules(path)
	if err != nil {
		return err
	}
	limiter, err := weir.New(weir.Config{Rules: rules})
	if err != nil {
		return err
	}
	defer limiter.Close()
	limit, err := httplimit.Middleware(httplimit.Config{Backend: limiter})
	if err != nil {
		return err
	}
	reloadOnHangup(limiter, path)

	hello := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "hello") })
	server := &http.Server{Addr: listen, Handler: limit(hello), ReadHeaderTimeout: 10 * time.Second}
	return server.ListenAndServe()
}

func reloadOnHangup(limiter *weir.Limiter, path string) {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	go func() {
		for range hangups {
			rules, err := readRules(path)
			if err == nil {
				err = limiter.SetRules(rules...)
			}
			if err != nil {
				log.Printf("keeping %q: %v", limiter.Rules(), err)
				continue
			}
			log.Printf("now applying %q", rules)
		}
	}()
}

func readRules(path string) ([]weir.Rule, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var config struct {
		Rules []weir.Rule `yaml:"rules"`
	}
	decoder := yaml.NewDecoder(file)
	decoder.KnownFields(true)
	if err := decoder.Decode(&config); err != nil {
		return nil, fmt.Errorf("reading %s: %w", path, err)
	}
	return config.Rules, nil
}
