package mixed

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weir/weir"
)

// A stage is what the players of a scene share: the limiters, the time and the history.
type stage struct {
	subject Subject
	time    timeline
	history *history
	order   atomic.Int64
	quota   weir.Backend
	late    bool // see scene

	changing sync.Mutex                     // held while a plan is made or rules are set
	limiters atomic.Pointer[[]weir.Backend] // the root, and then its plans
}

// newStage opens the scene's limiters. If it cannot, the history has the failure.
func newStage(subject Subject, sc scene, t timeline, clock weir.Clock) *stage {
	st := &stage{subject: subject, time: t, late: sc.late}
	st.history = &history{rules: sc.rules, precision: subject.Precision}
	first, err := subject.Open(slices.Clone(sc.rules), clock)
	if err == nil {
		st.quota, err = subject.Open([]weir.Rule{weir.FixedWindow(3, 4*sc.unit)}, clock)
	}
	if err != nil {
		st.history.fail(fmt.Errorf("opening a backend: %w", err))
		return st
	}
	st.limiters.Store(&[]weir.Backend{first})
	st.noteRules(st.now())
	for _, rules := range sc.plans {
		st.makePlan(root, rules)
	}
	return st
}

func (st *stage) now() moment { return moment{order: st.order.Add(1), at: st.time.elapsed()} }

func (st *stage) isFake() bool {
	_, fake := st.time.(*fakeTime)
	return fake
}

func (st *stage) canWaitForSeveral() bool { return !st.isFake() || st.subject.Rest != nil }

func (st *stage) limiterCount() int { return len(*st.limiters.Load()) }

func (st *stage) limiter(number int) weir.Backend {
	if number == quota {
		return st.quota
	}
	return (*st.limiters.Load())[number]
}

func (st *stage) makePlan(parent int, rules []weir.Rule) {
	st.changing.Lock()
	defer st.changing.Unlock()
	limiters := *st.limiters.Load()
	if parent >= len(limiters) || len(limiters) > maxPlans {
		return
	}
	began := st.now()
	plan, err := weir.WithRules(limiters[parent], slices.Clone(rules)...)
	if err != nil {
		st.history.fail(fmt.Errorf("WithRules of %v: %w", rules, err))
		return
	}
	st.history.noteVersion(len(limiters), plan.Rules(), began, st.now())
	limiters = append(slices.Clone(limiters), plan)
	st.limiters.Store(&limiters)
}

func (st *stage) setRules(number int, rules []weir.Rule) {
	st.changing.Lock()
	defer st.changing.Unlock()
	if number >= st.limiterCount() {
		return
	}
	setter, ok := st.limiter(number).(interface{ SetRules(...weir.Rule) error })
	if !ok {
		st.history.fail(fmt.Errorf("%T has no SetRules method", st.limiter(number)))
		return
	}
	// Another player may have replaced the window since these rules were chosen.
	for _, old := range st.limiter(number).Rules() {
		if slices.ContainsFunc(rules, func(r weir.Rule) bool { return r.Name == old.Name && r.Algorithm != old.Algorithm }) {
			return
		}
	}
	began := st.now()
	if err := setter.SetRules(slices.Clone(rules)...); err != nil {
		st.history.fail(fmt.Errorf("SetRules of %v: %w", rules, err))
	}
	st.noteRules(began)
}

// noteRules records the rules of every limiter, since plans follow their parents.
func (st *stage) noteRules(began moment) {
	ended := st.now()
	for number, l := range *st.limiters.Load() {
		st.history.noteVersion(number, l.Rules(), began, ended)
	}
}
