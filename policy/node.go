package policy

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
)

// The most that a document may have.
const (
	maxFileSize = 64 << 20
	maxNodes    = 10_000_000
	maxDepth    = 16
)

// A node is a value in a JSON or YAML document. A scalar keeps the text that was written, so a
// key such as 007 is not taken for a number, and one decoder serves both formats.
type node struct {
	shape shape
	name  string // if it is a field of an object
	text  string
	items []node // a list's values, or an object's fields
}

type shape uint8

const (
	shapeNull shape = iota
	shapeScalar
	shapeList
	shapeObject
)

// String describes n for an error.
func (n *node) String() string {
	if n.shape == shapeScalar {
		return fmt.Sprintf("%.100q", n.text)
	}
	return [...]string{shapeNull: "empty", shapeList: "a list", shapeObject: "an object"}[n.shape]
}

// quoteIfOdd returns a name from a document in a form that is safe in an error.
func quoteIfOdd(name string) string {
	if isName(name) {
		return name
	}
	return fmt.Sprintf("%.100q", name)
}

// A jsonReader reads nodes from JSON.
type jsonReader struct {
	*json.Decoder
	nodes int
}

func readJSON(data []byte) (node, error) {
	if len(data) > maxFileSize {
		return node{}, errTooLarge
	}
	r := jsonReader{Decoder: json.NewDecoder(bytes.NewReader(data))}
	r.UseNumber()
	return r.read(0)
}

var errTooLarge = fmt.Errorf("the document is too large; a policy has at most %d MiB, and %d values", maxFileSize>>20, maxNodes)

func (r *jsonReader) read(depth int) (node, error) {
	if r.nodes++; r.nodes > maxNodes {
		return node{}, errTooLarge
	}
	token, err := r.Token()
	switch token := token.(type) {
	case string:
		return node{shape: shapeScalar, text: token}, nil
	case json.Number:
		return node{shape: shapeScalar, text: string(token)}, nil
	case bool:
		return node{shape: shapeScalar, text: strconv.FormatBool(token)}, nil
	case json.Delim:
		if token == '[' {
			return r.readItems(shapeList, depth)
		}
		return r.readItems(shapeObject, depth)
	}
	return node{}, err
}

func (r *jsonReader) readItems(s shape, depth int) (node, error) {
	if depth == maxDepth {
		return node{}, errors.New("the document is nested too deeply to be a policy; check that it is the right file")
	}
	n := node{shape: s}
	for r.More() {
		var name, item node
		var err error
		if s == shapeObject {
			name, err = r.read(depth + 1)
			r.nodes--
		}
		if err == nil {
			item, err = r.read(depth + 1)
		}
		if err != nil {
			return node{}, err
		}
		item.name = name.text
		n.items = append(n.items, item)
	}
	_, err := r.Token() // the closing bracket
	return n, err
}

// UnmarshalYAML has the form that YAML libraries accept from a package that imports none of them.
// They do not call it for a null.
func (n *node) UnmarshalYAML(unmarshal func(any) error) error {
	if n.shape = shapeScalar; unmarshal(&n.text) == nil {
		return nil
	}
	if n.shape = shapeList; unmarshal(new([]unread)) == nil {
		return unmarshal(&n.items)
	}
	n.shape = shapeObject
	var fields map[string]node
	err := unmarshal(&fields)
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		field := fields[name]
		field.name = name
		n.items = append(n.items, field)
	}
	return err
}

// An unread takes any YAML value, and ignores it.
type unread struct{}

func (*unread) UnmarshalYAML(func(any) error) error { return nil }
