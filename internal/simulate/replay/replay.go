package replay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir"
)

// MaxHorizon is the longest horizon.
const MaxHorizon = 366 * 24 * time.Hour

// Config says what to replay against. It needs a policy, a file or a goal.
type Config struct {
	// Files come first among the report's policies. With any, each source must be an [AttributeSource].
	Files []*PolicyFile
	// Policies are tried side by side, each on its own limiter.
	Policies [][]weir.Rule
	// Suggest, if not nil, asks for a suggestion.
	Suggest *Goal
	// Horizon is how far a request may trail those before it in its source
	// and be sure of its turn.
	Horizon time.Duration
	// MaxClients is how many distinct keys there may be, and how many each limit of a file may
	// have in use; by default the most there can be.
	MaxClients int
	// ShowKeys lets the notes quote a request's attributes.
	ShowKeys bool
}

// Run replays the sources, of which there is at least one, merged by time.
// A source with no readable request is an error.
func Run(ctx context.Context, c Config, sources ...Source) (*Report, error) {
	return c.run(ctx, newMerger(sources, int64(c.Horizon)))
}

// A pass hands batches of requests to visit, in time order.
type pass func(ctx context.Context, visit func([]request) error) error

func (c Config) run(ctx context.Context, m *merger) (*Report, error) {
	r := &Report{HorizonSeconds: c.Horizon.Seconds(), Notes: []string{}}
	m.clients.limit = cmp.Or(c.MaxClients, MaxClients)
	var err error
	switch {
	case c.Suggest == nil:
		err = r.judge(ctx, c, m, m.each)
	case len(c.Files)+len(c.Policies) > 0:
		p := &peaks{goal: *c.Suggest, clients: m.clients}
		if err = r.judge(ctx, c, m, tee(m.each, p.add)); err == nil {
			_, r.Suggestion, err = p.suggest()
		}
	default:
		err = r.judgeSuggestion(ctx, *c.Suggest, m)
	}
	if err != nil {
		return nil, err
	}
	for _, f := range m.feeds {
		in := f.input()
		r.Inputs = append(r.Inputs, in)
		r.Unreadable += in.Unreadable
		r.Late += in.Late
		r.fingerprint.merge(f.fingerprint)
		r.fractions = r.fractions || f.fractions
		for _, note := range in.Notes {
			r.Notes = append(r.Notes, in.Name+": "+note)
		}
		if f.late > 0 {
			r.Notes = append(r.Notes, lateNote(in, time.Duration(f.behind), m))
		}
	}
	return r, nil
}

// tee returns a pass that shows each batch to also as well.
func tee(p pass, also func([]request) error) pass {
	return func(ctx context.Context, visit func([]request) error) error {
		return p(ctx, func(batch []request) error { return errors.Join(also(batch), visit(batch)) })
	}
}

func (r *Report) judge(ctx context.Context, c Config, m *merger, p pass) error {
	j, err := newJudge(c, m)
	if err != nil {
		return err
	}
	if err := p(ctx, j.add); err != nil {
		return err
	}
	return j.finish(r)
}

// judgeSuggestion finds a rule in one pass, and tries it in a second.
func (r *Report) judgeSuggestion(ctx context.Context, g Goal, m *merger) error {
	s, err := newSpool()
	if err != nil {
		return err
	}
	defer s.close()
	p := &peaks{goal: g, clients: m.clients}
	if err := tee(m.each, s.add)(ctx, p.add); err != nil {
		return err
	}
	var rule weir.Rule
	if rule, r.Suggestion, err = p.suggest(); err != nil {
		return err
	}
	return r.judge(ctx, Config{Policies: [][]weir.Rule{{rule}}}, m, s.each)
}

func lateNote(in Input, behind time.Duration, m *merger) string {
	note := fmt.Sprintf("%s: %d of %d requests came too far out of order, and are left out of the totals. ", in.Name, in.Late, in.Requests)
	switch {
	case m.overflowed:
		return note + fmt.Sprintf("The lines within the horizon filled the buffer of %d MiB; sort the log by time.", m.limit>>20)
	case behind >= MaxHorizon:
		return note + "The furthest is over a year behind, beyond any --horizon; check the log's times."
	}
	return note + fmt.Sprintf("To replay them, use --horizon %v or, if this is several logs joined, name each by itself.",
		behind.Truncate(time.Second)+time.Second)
}
