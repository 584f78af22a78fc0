module github.com/weir/weir/contrib/redislimit

go 1.25.0

replace github.com/weir/weir => ../../

require (
	github.com/redis/go-redis/v9 v9.22.0
	github.com/weir/weir v0.0.0-20270102090433-0167dbedc5a9
	github.com/stretchr/testify v1.12.1
	github.com/valkey-io/valkey-go v1.0.76
	golang.org/x/sync v0.22.0
)

require (
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	go.uber.org/atomic v1.11.0 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
	golang.org/x/sys v0.43.0 // indirect
)
