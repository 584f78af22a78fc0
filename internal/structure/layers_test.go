package structure

import (
	"go/ast"
	"go/build"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// layers are those of docs/architecture.md, lowest first.
var layers = [][]string{
	{"doc.go", "rule.go", "decision.go", "config.go", "clock.go"},
	{"gcra.go", "window.go", "meter.go", "meter_snapshot.go", "fastcheck.go", "ruleset.go"},
	{"shard*.go"},
	{"lookup*.go", "decide*.go"},
	{"wait*.go", "reserve.go", "limiter.go", "batch.go", "adjust.go", "takeall.go", "backend.go", "snapshot.go"},
}

const tableLayer = 2

func layerOf(t *testing.T, file string) int {
	layer := slices.IndexFunc(layers, func(patterns []string) bool {
		return slices.ContainsFunc(patterns, func(pattern string) bool {
			matched, _ := filepath.Match(pattern, filepath.Base(file))
			return matched
		})
	})
	require.GreaterOrEqual(t, layer, 0, "%s is in no layer", file)
	return layer
}

type rootPackage struct {
	files *token.FileSet
	types *types.Package
	uses  map[*ast.Ident]types.Object
}

var loadRoot = sync.OnceValues(func() (rootPackage, error) {
	root := rootPackage{files: token.NewFileSet(), uses: map[*ast.Ident]types.Object{}}
	dir, err := filepath.Abs("../..")
	if err != nil {
		return root, err
	}
	found, err := build.ImportDir(dir, 0)
	if err != nil {
		return root, err
	}
	files := make([]*ast.File, len(found.GoFiles))
	for i, name := range found.GoFiles {
		if files[i], err = parser.ParseFile(root.files, filepath.Join(dir, name), nil, 0); err != nil {
			return root, err
		}
	}
	config := types.Config{Importer: importer.ForCompiler(root.files, "source", nil)}
	root.types, err = config.Check("weir", root.files, files, &types.Info{Uses: root.uses})
	return root, err
})

func TestLayers(t *testing.T) {
	root, err := loadRoot()
	require.NoError(t, err)
	downward := 0
	for name, object := range root.uses {
		if object.Pkg() != root.types {
			continue
		}
		use, declaration := root.files.Position(name.Pos()), root.files.Position(object.Pos())
		switch from, to := layerOf(t, use.Filename), layerOf(t, declaration.Filename); {
		case from < to:
			t.Errorf("%v uses %s, which is in a higher layer: %v", use, name.Name, declaration)
		case from > to:
			downward++
		}
	}
	require.Positive(t, downward)
}

func TestOnlyTheTableTouchesAnArraysFields(t *testing.T) {
	root, err := loadRoot()
	require.NoError(t, err)
	array, ok := root.types.Scope().Lookup("array").Type().Underlying().(*types.Struct)
	require.True(t, ok)
	fields := map[types.Object]bool{}
	for field := range array.Fields() {
		fields[field] = !field.Embedded() // whose own fields the compiler guards
	}
	touches := 0
	for name, object := range root.uses {
		if use := root.files.Position(name.Pos()); fields[object] {
			if touches++; layerOf(t, use.Filename) != tableLayer {
				t.Errorf("%v touches array.%s", use, name.Name)
			}
		}
	}
	require.Positive(t, touches)
}
