package main

import (
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/go-faster/jx"

	"github.com/weir/weir"
	"github.com/weir/weir/policy"
)

// This file is the routes under /v1, which openapi.yaml describes.

const (
	maxValueBytes = 4096 // in an attribute's name, and in its value
	maxBlock      = 100 * 365 * 24 * time.Hour
)

// readAttributes reads the field that has them into x.
func (x *exchange) readAttributes() error {
	return readObject(&x.decoder, func(name []byte) error {
		value, err := readScalar(&x.decoder)
		if max(len(name), len(value)) > maxValueBytes {
			return fmt.Errorf("it is too long; give a name and a value of at most %d bytes each", maxValueBytes)
		}
		x.attributes[string(name)] = value
		return err
	})
}

// readRequest reads a body that has only attributes.
func (x *exchange) readRequest() error {
	return x.readFields(func(name []byte) error {
		if string(name) != "attributes" {
			return notAField("attributes")
		}
		return x.readAttributes()
	})
}

func (s *server) take(x *exchange) (int, error) {
	if err := x.readRequest(); err != nil {
		return 0, err
	}
	answer, err := s.issuer.Take(x.ctx, x.attributes, x.header)
	if err != nil {
		return 0, err
	}
	e := &x.out
	e.ObjStart()
	defer e.ObjEnd()
	e.FieldStart("allowed")
	if e.Bool(answer.Allowed); answer.Allowed {
		x.writeTicket(&answer)
		return http.StatusOK, nil
	}
	e.FieldStart("denied_by")
	if e.Str(answer.DeniedBy); answer.RetryAfter < weir.Never {
		e.FieldStart("retry_after")
		writeSeconds(e, max(answer.RetryAfter, 1))
	}
	return http.StatusTooManyRequests, nil
}

func (x *exchange) writeTicket(answer *policy.Answer) {
	x.out.FieldStart("ticket")
	x.out.Str(answer.Ticket)
	x.out.FieldStart("renew_after")
	writeSeconds(&x.out, answer.RenewAfter)
}

var errNoTicket = badRequestf(`there is no ticket; send {"ticket": "..."}, with the one from /v1/take`)

func (s *server) settle(x *exchange) (int, error) {
	var ticket string
	err := x.readFields(func(name []byte) (err error) {
		switch string(name) {
		case "ticket":
			ticket, err = readText(&x.decoder)
			return err
		case "costs":
			return readObject(&x.decoder, func(name []byte) error {
				cost, err := readWhole(&x.decoder, 63)
				x.costs[string(name)] = int64(cost)
				return err
			})
		}
		return notAField("ticket and costs")
	})
	if err != nil {
		return 0, err
	} else if ticket == "" {
		return 0, errNoTicket
	}
	first, err := s.issuer.Settle(x.ctx, ticket, x.costs)
	x.out.ObjStart()
	x.out.FieldStart("settled")
	x.out.Bool(first)
	x.out.ObjEnd()
	return http.StatusOK, err
}

func (s *server) renew(x *exchange) (int, error) {
	var ticket string
	err := x.readFields(func(name []byte) (err error) {
		if string(name) != "ticket" {
			return notAField("ticket")
		}
		ticket, err = readText(&x.decoder)
		return err
	})
	if err != nil {
		return 0, err
	} else if ticket == "" {
		return 0, errNoTicket
	}
	answer, err := s.issuer.Renew(x.ctx, ticket)
	x.out.ObjStart()
	x.writeTicket(&answer)
	x.out.ObjEnd()
	return http.StatusOK, err
}

func (s *server) usage(x *exchange) (int, error) {
	if err := x.readRequest(); err != nil {
		return 0, err
	}
	all, err := s.policy.Usage(x.ctx, x.attributes)
	x.out.ObjStart()
	x.out.FieldStart("limits")
	x.out.ArrStart()
	for i := range all {
		writeUsage(&x.out, &all[i])
	}
	x.out.ArrEnd()
	x.out.ObjEnd()
	return http.StatusOK, err
}

// writeUsage writes the fields that u.MarshalJSON does.
func writeUsage(e *jx.Encoder, u *policy.Usage) {
	finite := func(name string, n int64) {
		if e.FieldStart(name); u.Limit == weir.Unlimited {
			e.Null()
		} else {
			e.Int64(n)
		}
	}
	e.ObjStart()
	writeText(e, "name", u.Name)
	writeText(e, "rule", u.Rule.Named("").String())
	finite("limit", u.Limit)
	e.FieldStart("used")
	e.Int64(u.Used)
	finite("remaining", u.Remaining)
	e.FieldStart("reset_after")
	writeSeconds(e, u.ResetAfter)
	writeFlag(e, "blocked", u.Blocked)
	writeFlag(e, "fallback", u.Fallback)
	e.ObjEnd()
}

// readTarget reads the body of an admin's request, and returns the limits that it names. other reads any further field.
func (x *exchange) readTarget(other func(name []byte) error) (limits []string, _ error) {
	err := x.readFields(func(name []byte) error {
		switch string(name) {
		case "attributes":
			return x.readAttributes()
		case "limits":
			return readList(&x.decoder, maxFields, func() error {
				limit, err := readText(&x.decoder)
				limits = append(limits, limit)
				return err
			})
		}
		return other(name)
	})
	return limits, err
}

func (s *server) reset(x *exchange) (int, error) {
	limits, err := x.readTarget(func([]byte) error { return notAField("attributes and limits") })
	if err != nil {
		return 0, err
	}
	x.out.ObjEmpty()
	return http.StatusOK, s.policy.Reset(x.ctx, x.attributes, limits...)
}

func (s *server) block(x *exchange) (int, error) {
	length := time.Duration(-1)
	limits, err := x.readTarget(func(name []byte) error {
		if string(name) != "duration" {
			return notAField("attributes, duration and limits")
		}
		text, err := readScalar(&x.decoder)
		if err == nil {
			length, err = parseDuration(text)
		}
		return err
	})
	if err != nil {
		return 0, err
	} else if length < 0 {
		return 0, badRequestf(`there is no duration; add one, such as "1h", or 0 to lift a block`)
	}
	x.out.ObjEmpty()
	return http.StatusOK, s.policy.Block(x.ctx, x.attributes, length, limits...)
}

// parseDuration reads a number of seconds, or a time with its unit.
func parseDuration(text string) (time.Duration, error) {
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	d, err := time.ParseDuration(text)
	if err != nil || d < 0 || d > maxBlock {
		return 0, errors.New(`it is not a time from 0 to 100 years; give seconds, or text such as "90m" or "24h"`)
	}
	return d, nil
}
