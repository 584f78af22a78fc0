package weir_test

import (
	"math/rand/v2"
	"testing"

	"github.com/weir/weir/internal/refmodel"
)

// FuzzOperations reads its input as a choice of rules and a sequence of every
// operation, and checks each answer against the reference model.
func FuzzOperations(f *testing.F) {
	for seed := range byte(8) {
		input := make([]byte, 300)
		_, _ = rand.NewChaCha8([32]byte{seed}).Read(input) // never fails
		f.Add(input)
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		input = input[:min(len(input), 600)]
		pick := func(n int) (choice int) {
			if len(input) > 0 {
				choice, input = int(input[0])%n, input[1:]
			}
			return choice
		}
		refmodel.Run(t, pick, func() bool { return len(input) > 0 })
	})
}
