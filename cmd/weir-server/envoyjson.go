package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	types "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"github.com/go-faster/jx"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir/cmd/weir-server/internal/envoy"
)

// This file is /json: Envoy's messages in protobuf's JSON form. A test holds it to protojson.

func (s *server) shouldRateLimit(x *exchange) (int, error) {
	call := new(rls.RateLimitRequest)
	if err := x.readCall(call); err != nil {
		return 0, err
	}
	answer, err := s.envoy.ShouldRateLimit(x.ctx, call)
	switch failure := status.Convert(err); {
	case failure.Code() == codes.InvalidArgument:
		return 0, badRequest{errors.New(failure.Message())}
	case err != nil:
		return 0, errors.New(failure.Message())
	}
	if writeAnswer(&x.out, answer); answer.GetOverallCode() != rls.RateLimitResponse_OK {
		return http.StatusTooManyRequests, nil
	}
	return http.StatusOK, nil
}

func (x *exchange) readCall(call *rls.RateLimitRequest) error {
	d := &x.decoder
	return x.readFields(func(name []byte) (err error) {
		switch string(name) {
		case "domain":
			call.Domain, err = readText(d)
		case "hitsAddend", "hits_addend":
			call.HitsAddend, err = readUint32(d)
		case "descriptors":
			err = readList(d, envoy.MaxDescriptors, func() error {
				descriptor := new(common.RateLimitDescriptor)
				call.Descriptors = append(call.Descriptors, descriptor)
				return readDescriptor(d, descriptor)
			})
		default:
			err = notAField("domain, descriptors and hitsAddend")
		}
		return err
	})
}

func readDescriptor(d *jx.Decoder, to *common.RateLimitDescriptor) error {
	return readObject(d, func(name []byte) (err error) {
		switch string(name) {
		case "entries":
			err = readList(d, envoy.MaxEntries, func() error {
				entry := new(common.RateLimitDescriptor_Entry)
				to.Entries = append(to.Entries, entry)
				return readEntry(d, entry)
			})
		case "limit":
			to.Limit = new(common.RateLimitDescriptor_RateLimitOverride)
			err = readOverride(d, to.Limit)
		case "hitsAddend", "hits_addend":
			to.HitsAddend = new(wrapperspb.UInt64Value)
			to.HitsAddend.Value, err = readWhole(d, 64)
		case "isNegativeHits", "is_negative_hits":
			to.IsNegativeHits, err = d.Bool()
		default:
			err = notAField("entries, limit, hitsAddend and isNegativeHits")
		}
		return err
	})
}

func readEntry(d *jx.Decoder, to *common.RateLimitDescriptor_Entry) error {
	return readObject(d, func(name []byte) (err error) {
		switch string(name) {
		case "key":
			to.Key, err = readText(d)
		case "value":
			to.Value, err = readText(d)
		default:
			err = notAField("key and value")
		}
		return err
	})
}

func readOverride(d *jx.Decoder, to *common.RateLimitDescriptor_RateLimitOverride) error {
	return readObject(d, func(name []byte) (err error) {
		switch string(name) {
		case "requestsPerUnit", "requests_per_unit":
			to.RequestsPerUnit, err = readUint32(d)
		case "unit":
			to.Unit, err = readUnit(d)
		case "unitMultiplier", "unit_multiplier":
			to.UnitMultiplier = new(wrapperspb.UInt32Value)
			to.UnitMultiplier.Value, err = readUint32(d)
		default:
			err = notAField("requestsPerUnit, unit and unitMultiplier")
		}
		return err
	})
}

func readUint32(d *jx.Decoder) (uint32, error) {
	n, err := readWhole(d, 32)
	return uint32(n), err
}

// readUnit reads a unit's name or number.
func readUnit(d *jx.Decoder) (types.RateLimitUnit, error) {
	if d.Next() == jx.Number {
		n, err := readWhole(d, 31)
		return types.RateLimitUnit(n), err
	}
	name, err := readText(d)
	n, ok := types.RateLimitUnit_value[name]
	if !ok {
		return 0, cmp.Or(err, fmt.Errorf("it is %.40q; give SECOND, MINUTE, HOUR, DAY, MONTH or YEAR", name))
	}
	return types.RateLimitUnit(n), nil
}

// writeAnswer writes the fields that the service sets. As in protojson, those that are zero are left out.
func writeAnswer(e *jx.Encoder, answer *rls.RateLimitResponse) {
	e.ObjStart()
	writeText(e, "overallCode", rls.RateLimitResponse_Code_name[int32(answer.GetOverallCode())])
	e.FieldStart("statuses")
	e.ArrStart()
	for _, own := range answer.GetStatuses() {
		e.ObjStart()
		writeText(e, "code", rls.RateLimitResponse_Code_name[int32(own.GetCode())])
		if limit := own.GetCurrentLimit(); limit != nil {
			e.FieldStart("currentLimit")
			e.ObjStart()
			writeText(e, "name", limit.GetName())
			writeCount(e, "requestsPerUnit", limit.GetRequestsPerUnit())
			writeText(e, "unit", rls.RateLimitResponse_RateLimit_Unit_name[int32(limit.GetUnit())])
			writeCount(e, "unitMultiplier", limit.GetUnitMultiplier().GetValue())
			e.ObjEnd()
		}
		writeCount(e, "limitRemaining", own.GetLimitRemaining())
		if wait := own.GetDurationUntilReset(); wait != nil {
			var room [24]byte
			e.FieldStart("durationUntilReset")
			e.ByteStr(append(strconv.AppendInt(room[:0], wait.GetSeconds(), 10), 's'))
		}
		e.ObjEnd()
	}
	e.ArrEnd()
	e.ObjEnd()
}
