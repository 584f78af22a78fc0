package policy

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
)

// A decoder sets a Go value from a node. Unlike those of a library, it can say in which limit and
// field a mistake is, and what to write there.
type decoder func(*node) error

// A located is a mistake at a path in a document, such as plans.pro[0].
type located struct {
	path string
	err  error
	// isLimit says that the path is a limit's label, which needs nothing before it.
	isLimit bool
}

func (e *located) Error() string { return strings.TrimPrefix(e.path, ".") + ": " + e.err.Error() }

func (e *located) Unwrap() error { return e.err }

// at puts one more step before the path of err, if there is one.
func at(step string, err error) error {
	var inner *located
	switch {
	case err == nil:
		return nil
	case !errors.As(err, &inner):
		return &located{path: step, err: err}
	case !inner.isLimit:
		inner.path = step + inner.path
	}
	return inner
}

// fields are those that an object may have.
type fields []field

type field struct {
	name   string
	decode decoder
}

// decodeObject decodes each field of n. One that is null is as good as left out.
func decodeObject(n *node, known fields) error {
	names := func() string {
		var names []string
		for _, f := range known {
			names = append(names, f.name)
		}
		return strings.Join(names, ", ")
	}
	if n.shape != shapeObject {
		return fmt.Errorf("it is %v; write an object, with some of %s", n, names())
	}
	for i := range n.items {
		item := &n.items[i]
		which := slices.IndexFunc(known, func(f field) bool { return f.name == item.name })
		switch {
		case which < 0:
			return fmt.Errorf("%.100q is not a field here; use one of %s", item.name, names())
		case n.field(item.name) != item:
			return fmt.Errorf("%s is given twice; keep one", item.name)
		case item.shape == shapeNull:
			continue
		}
		if err := known[which].decode(item); err != nil {
			return at("."+item.name, err)
		}
	}
	return nil
}

// field returns the first of an object's fields with that name, or a null.
func (n *node) field(name string) *node {
	if i := slices.IndexFunc(n.items, func(item node) bool { return item.name == name }); i >= 0 {
		return &n.items[i]
	}
	return new(node)
}

// list decodes a list. One value stands for a list of it, and a null for an empty one.
func list[T string | weir.Rule | Override](to *[]T, each func(*T) decoder) decoder {
	return func(n *node) error {
		switch n.shape {
		case shapeNull:
			return nil
		case shapeScalar, shapeObject:
			*to = make([]T, 1)
			return each(&(*to)[0])(n)
		}
		if len(n.items) > maxOverrides {
			return fmt.Errorf("the list has %d items; no list has more than %d", len(n.items), maxOverrides)
		}
		*to = make([]T, len(n.items))
		for i := range n.items {
			if err := each(&(*to)[i])(&n.items[i]); err != nil {
				return at(fmt.Sprintf("[%d]", i), err)
			}
		}
		return nil
	}
}

// mapping decodes an object whose names are the user's own.
func mapping[T string | float64 | []string | []weir.Rule](to *map[string]T, each func(*T) decoder) decoder {
	return func(n *node) error {
		if n.shape != shapeObject {
			return fmt.Errorf("it is %v; write an object, with a value for each name", n)
		}
		*to = make(map[string]T, len(n.items))
		for i := range n.items {
			item := &n.items[i]
			if _, twice := (*to)[item.name]; twice {
				return fmt.Errorf("%s is given twice; keep one", quoteIfOdd(item.name))
			}
			var value T
			if err := each(&value)(item); err != nil {
				return at("."+quoteIfOdd(item.name), err)
			}
			(*to)[item.name] = value
		}
		return nil
	}
}

// scalar decodes one value, which want describes. set reports whether it will do.
func scalar(want string, set func(string) bool) decoder {
	return func(n *node) error {
		if n.shape != shapeScalar || !set(n.text) {
			return fmt.Errorf("it is %v; write %s", n, want)
		}
		return nil
	}
}

func text(to *string) decoder {
	return scalar("text", func(s string) bool { *to = s; return true })
}

func number[T int | int64](to *T) decoder {
	return scalar("a whole number, in plain digits", func(s string) bool {
		n, err := strconv.ParseInt(s, 10, 64)
		*to = T(n)
		return err == nil && int64(*to) == n
	})
}

func fraction(to *float64) decoder {
	return scalar("a number, such as 4 or 0.5", func(s string) bool {
		var err error
		*to, err = strconv.ParseFloat(s, 64)
		return err == nil
	})
}

func boolean(to *bool) decoder {
	return scalar("true or false", func(s string) bool {
		var err error
		*to, err = strconv.ParseBool(s)
		return err == nil
	})
}

func duration(to *time.Duration) decoder {
	return scalar("a time, such as 30s, 10m or 24h", func(s string) bool {
		var err error
		*to, err = time.ParseDuration(s)
		return err == nil
	})
}
