package configfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"go.yaml.in/yaml/v3"
)

const (
	// maxFields bounds a mapping, since the library compares each of its keys with every other.
	maxFields = 10_000
	// With its aliases written out, a document may have aliasFactor times its bytes, and aliasAllowance more.
	aliasFactor, aliasAllowance = 10, 4 << 20
)

// ParseYAML returns the one document in data that is not empty. It refuses one that would take long to decode.
func ParseYAML(data []byte) (found *yaml.Node, _ error) {
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && found == nil:
			return nil, errors.New("the file is empty; write its rules, or remove it")
		case errors.Is(err, io.EOF):
			e := expansion{room: aliasAllowance + aliasFactor*len(data), sizes: map[*yaml.Node]int{}}
			return found, e.check(found)
		case err != nil:
			return nil, fmt.Errorf("%w; write YAML, indented with spaces and saved as UTF-8", err)
		case document.Content[0].ShortTag() == "!!null":
		case found != nil:
			return nil, fmt.Errorf("line %d: a second document begins; keep one in each file", document.Line)
		default:
			found = document.Content[0]
		}
	}
}

// An expansion measures a document as if its aliases were written out, without writing them.
type expansion struct {
	room  int
	sizes map[*yaml.Node]int // of the anchors that have ended
}

func (e *expansion) check(n *yaml.Node) error {
	before, size := e.room, 1+len(n.Value)
	switch n.Kind {
	case yaml.AliasNode:
		if size = e.sizes[n.Alias]; size == 0 {
			return fmt.Errorf("line %d: the alias *%.100s is inside its own anchor, or in another document; write out what it stands for", n.Line, n.Value)
		}
	case yaml.MappingNode:
		if err := checkFields(n); err != nil {
			return err
		}
	}
	if e.room -= size; e.room < 0 {
		return fmt.Errorf("line %d: aliases make the file more than %d MiB and %d times its size; use fewer inside one another", n.Line, aliasAllowance>>20, aliasFactor)
	}
	for _, child := range n.Content {
		if err := e.check(child); err != nil {
			return err
		}
	}
	if n.Anchor != "" {
		e.sizes[n] = before - e.room
	}
	return nil
}

// checkFields reports the first key that a mapping repeats. The library would write an error for every pair.
func checkFields(mapping *yaml.Node) error {
	if n := len(mapping.Content) / 2; n > maxFields {
		return fmt.Errorf("line %d: a mapping has %d fields, and the most is %d; check that it is the right file", mapping.Line, n, maxFields)
	}
	lines := map[string]int{}
	for i := 0; i < len(mapping.Content); i += 2 {
		key := mapping.Content[i]
		if first, ok := lines[key.Value]; ok {
			return fmt.Errorf("line %d: %.100q is on line %d too; keep one, or begin a new item with a dash", key.Line, key.Value, first)
		}
		lines[key.Value] = key.Line
	}
	return nil
}
