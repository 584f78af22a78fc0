package accesslog

// A problem is why one line cannot be read. Reading goes on; after an error of
// any other type it stops.
type problem string

func (p problem) Error() string { return string(p) }

const (
	errNoRequest problem = "not a request" // a header, comment or server's message
	errTooLong   problem = "longer than 64 KiB"
	errFormat    problem = "not a common or combined log line, a JSON object, or a CSV row with a time"
	errCombined  problem = "not a common or combined log line"
	errJSON      problem = "not one JSON object on one line; rewrite the file with jq -c . or, for an array, jq -c '.[]'"
	errColumns   problem = "more cells than the header has; quote cells that contain the separator"
	errTime      problem = "the time is not an epoch number, or a date with a time of day"
	errZone      problem = "the time's zone is not Z, UTC or an offset"
	errRange     problem = "the time is outside 1970 to 2199"
	errRounded   problem = "a spreadsheet has rounded the time; export it with all its digits"
	errTimeCut   problem = "cut short before the end of its time"
	errKeyCut    problem = "cut short before the end of its key"
	errAddress   problem = "the client's address is empty or damaged"
	errNoAgent   problem = "no User-Agent: the line is cut short or in the common format"
	errCost      problem = "the cost is not a whole number of 0 or more, in at most 18 digits"
)

const (
	maxExamples    = 5
	maxExampleText = 200
)

// A Problem is a line that could not be read.
type Problem struct {
	Line   int64
	Reason string
	Text   string // its first 200 bytes, not yet made safe to show
}

// A Summary says what a Reader has read so far. Lines that are blank, headers,
// titles, comments or a server's own messages count only in Lines.
type Summary struct {
	Name, Format                       string
	Lines, Events, Unreadable, TooLong int64
	Examples                           []Problem // the first few unreadable or too long
}

func (s *Summary) note(number int64, p problem, line []byte) {
	if p == errTooLong {
		s.TooLong++
	} else {
		s.Unreadable++
	}
	if len(s.Examples) < maxExamples {
		s.Examples = append(s.Examples, Problem{number, string(p), string(line[:min(len(line), maxExampleText)])})
	}
}
