module github.com/weir/weir/linearize

go 1.25.0

replace github.com/weir/weir => ../

require (
	github.com/anishathalye/porcupine v1.3.1
	github.com/weir/weir v0.0.0-20261227060822-7b8235350b7d
	github.com/stretchr/testify v1.12.1
)

require (
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
)
