package main

import (
	"unicode/utf8"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// A lenientCodec accepts a descriptor whose value is not UTF-8. Such a value may be a client's
// header, and Envoy lets a request pass if its call fails, so one byte would escape every limit.
type lenientCodec struct{ encoding.CodecV2 }

func (c lenientCodec) Unmarshal(data mem.BufferSlice, into any) error {
	err := c.CodecV2.Unmarshal(data, into)
	call, isCall := into.(*rls.RateLimitRequest)
	if err == nil || !isCall {
		return err
	}
	const descriptors, entries, value = 2, 1, 2 // the fields' numbers
	message := data.Materialize()
	mendField(message, descriptors, entries, value)
	return proto.Unmarshal(message, call)
}

// mendField mends the text at the end of a path of fields, in place.
func mendField(b []byte, path ...protowire.Number) {
	if len(path) == 0 {
		mendText(b)
		return
	}
	for len(b) > 0 {
		number, kind, size := protowire.ConsumeField(b)
		if size < 0 {
			return
		}
		if number == path[0] && kind == protowire.BytesType {
			_, _, tagSize := protowire.ConsumeTag(b)
			field, _ := protowire.ConsumeBytes(b[tagSize:])
			mendField(field, path[1:]...)
		}
		b = b[size:]
	}
}

// mendText turns each byte that is not UTF-8 into a question mark, so the length stays.
func mendText(text []byte) {
	for len(text) > 0 {
		r, size := utf8.DecodeRune(text)
		if r == utf8.RuneError && size == 1 {
			text[0] = '?'
		}
		text = text[size:]
	}
}
