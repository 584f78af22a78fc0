package main

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

// Running the mutants takes minutes, so this tells at once that a change has outdated one.
func TestEveryMutantApplies(t *testing.T) {
	t.Chdir("../..")
	for _, m := range slices.Concat(mutants, kernelMutants, planMutants, reserveMutants, waitMutants, assemblyMutants) {
		_, err := m.write(t.TempDir())
		assert.NoError(t, err, m.name)
	}
}
