package configuration_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/caarlos0/env/v11"
	"go.yaml.in/yaml/v3"

	"github.com/weir/weir"
)

func Example_json() {
	var config struct {
		Rules []weir.Rule `json:"rules"`
	}
	err := json.Unmarshal([]byte(`{"rules": ["10/s burst 20", "daily=1000/day"]}`), &config)
	fmt.Printf("%q %v\n", config.Rules, err)
	// Output: ["10/s burst 20" "daily=1000/day calendar"] <nil>
}

func Example_yaml() {
	var config struct {
		Plans map[string][]weir.Rule `yaml:"plans"`
	}
	err := yaml.Unmarshal([]byte(`
plans:
  free: [60 per minute]
  paid:
    - 100/s burst 200
    - daily=1_000_000/day
`), &config)
	fmt.Printf("%q %v\n", config.Plans, err)
	// Output: map["free":["60/min"] "paid":["100/s burst 200" "daily=1000000/day calendar"]] <nil>
}

func Example_plan() {
	free, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(10, time.Second, 20)}})
	if err != nil {
		log.Fatal(err)
	}
	defer free.Close()
	pro, err := free.WithRules(weir.TokenBucket(100, time.Second, 200))
	fmt.Println(pro.Rules(), err)
	// Output: [100/s burst 200] <nil>
}

func Example_flag() {
	flags := flag.NewFlagSet("server", flag.ExitOnError)
	var rule weir.Rule
	flags.TextVar(&rule, "rule", weir.TokenBucket(10, time.Second, 20), "the limit for each client")

	err := flags.Parse([]string{"-rule", "5/10m log"})
	fmt.Println(rule, err)
	// Output: 5/10m log <nil>
}

func Example_environment() {
	defer setenv("LOGIN_RULE", "5/10m log")()

	rule := weir.SlidingLog(3, time.Minute) // the default
	if text, ok := os.LookupEnv("LOGIN_RULE"); ok {
		if err := rule.UnmarshalText([]byte(text)); err != nil {
			log.Fatal("LOGIN_RULE: ", err)
		}
	}
	fmt.Println(rule)
	// Output: 5/10m log
}

func Example_environmentLibrary() {
	defer setenv("API_RULES", "10/s burst 20, daily=1000/day")()

	var config struct {
		Rules []weir.Rule `env:"API_RULES"` // separated by commas
	}
	err := env.Parse(&config)
	fmt.Printf("%q %v\n", config.Rules, err)
	// Output: ["10/s burst 20" "daily=1000/day calendar"] <nil>
}

func setenv(name, value string) (unset func()) {
	if err := os.Setenv(name, value); err != nil {
		log.Fatal(err)
	}
	return func() { _ = os.Unsetenv(name) }
}
