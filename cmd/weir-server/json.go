package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/go-faster/jx"
)

// This file reads and writes JSON a value at a time. Reflection, as in encoding/json and
// protojson, would take longer than all the rest of a request.

// readFields calls field for each field of the object that is x's body, with the decoder at its value.
func (x *exchange) readFields(field func(name []byte) error) error {
	body := bytes.TrimPrefix(x.in.Bytes(), []byte("\ufeff"))
	if !utf8.Valid(body) {
		return badRequestf("the body is not UTF-8; send JSON in that encoding")
	}
	x.decoder.ResetBytes(body)
	err := readObject(&x.decoder, field)
	if err == nil && (x.decoder.Next() != jx.Invalid || !errors.Is(x.decoder.Skip(), io.EOF)) {
		err = errors.New("there is more after the object; send only one")
	}
	if err != nil {
		return badRequestf("the body: %w", err)
	}
	return nil
}

// maxFields bounds an object, and so a request's attributes and costs.
const maxFields = 64

// readObject calls field for each of an object's fields that is not null. The name lasts as long as the body.
func readObject(d *jx.Decoder, field func(name []byte) error) error {
	if d.Next() != jx.Object {
		return errors.New("it is not an object; write JSON, in braces")
	}
	names := make([][]byte, 0, 8)
	fields, err := d.ObjIter()
	for err == nil && fields.Next() {
		name := fields.Key()
		for _, earlier := range names {
			if bytes.Equal(name, earlier) {
				return fmt.Errorf("%.100q is given twice; keep one", name)
			}
		}
		if names = append(names, name); len(names) > maxFields {
			return fmt.Errorf("it has more than %d fields; leave out those that no limit uses", maxFields)
		}
		if d.Next() == jx.Null {
			err = d.Null()
		} else if err := field(name); err != nil {
			return fmt.Errorf("%.100q: %w", name, err)
		}
	}
	if err == nil {
		err = fields.Err()
	}
	return err
}

// readList calls item for each of a list's items.
func readList(d *jx.Decoder, most int, item func() error) error {
	if d.Next() != jx.Array {
		return errors.New("it is not a list; write one, in square brackets")
	}
	items, err := d.ArrIter()
	for i := 0; err == nil && items.Next(); i++ {
		if i == most {
			return fmt.Errorf("it has too many items; give at most %d", most)
		}
		if err := item(); err != nil {
			return fmt.Errorf("[%d]: %w", i, err)
		}
	}
	if err == nil {
		err = items.Err()
	}
	return err
}

func notAField(known string) error { return errors.New("it is not a field here; use " + known) }

func readText(d *jx.Decoder) (string, error) {
	if d.Next() != jx.String {
		return "", errors.New("it is not text; put it in double quotes")
	}
	text, err := d.StrBytes()
	return string(text), err
}

// readScalar returns text, or a number as it is written.
func readScalar(d *jx.Decoder) (string, error) {
	if d.Next() != jx.Number {
		return readText(d)
	}
	number, err := d.Num()
	return string(number), err
}

// readWhole returns a whole number of up to so many bits, which may be in quotes.
func readWhole(d *jx.Decoder, bits int) (uint64, error) {
	text, err := readScalar(d)
	n, parseErr := strconv.ParseUint(text, 10, bits)
	if err != nil || parseErr != nil {
		return 0, fmt.Errorf("it is %.40q; give a whole number from 0 and below 2^%d, in plain digits", text, bits)
	}
	return n, nil
}

// writeSeconds writes a time in seconds, rounded up to a millisecond.
func writeSeconds(e *jx.Encoder, d time.Duration) {
	if d%time.Second == 0 {
		e.Int64(int64(d / time.Second))
		return
	}
	e.Float64(float64((d+time.Millisecond-1)/time.Millisecond) / 1000)
}

// These three write a field, unless its value is zero.

func writeText(e *jx.Encoder, name, text string) {
	if text != "" {
		e.FieldStart(name)
		e.Str(text)
	}
}

func writeCount(e *jx.Encoder, name string, n uint32) {
	if n != 0 {
		e.FieldStart(name)
		e.UInt32(n)
	}
}

func writeFlag(e *jx.Encoder, name string, isSet bool) {
	if isSet {
		e.FieldStart(name)
		e.Bool(true)
	}
}
