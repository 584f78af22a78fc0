package envoy

// The limits that tests go up to.
const (
	MaxText      = maxText
	MaxSpare     = maxSpare
	MaxOverrides = maxOverrides
	MaxCounters  = maxCounters
)

// CachedOverrides returns how many meters s keeps for overrides.
func (s *Service) CachedOverrides() int { return len(s.current.Load().overrides) }
