package accesslog

import (
	"errors"
	"iter"
	"net/netip"
	"slices"
	"strings"

	"github.com/weir/weir/httplimit"
)

// Apache and nginx are often set to log X-Forwarded-For beside the peer's address, at the
// start of a line that is otherwise a common or combined one:
//
//	203.0.113.7, 192.0.2.9 192.0.2.10 - - [04/Mar/2026:10:00:01 +0000] "GET ...
//	192.0.2.10 (203.0.113.7, 192.0.2.9) - - [04/Mar/2026:10:00:01 +0000] "GET ...
//
// A list of one address looks like a virtual host, so the layout is chosen for a whole file.
// The list is then cut out of each line, before a template can match what a client wrote in it.

var errHostOrList = errors.New(`the address before the proxy's could be a virtual host or X-Forwarded-For; ` +
	`say which with --log-format, as in '$http_x_forwarded_for $remote_addr - $remote_user [$time_local] $more'`)

// A listLayout takes a line apart, and returns in how many ways that can be done.
// If there is none, the split's rest is the whole line.
type listLayout func(text string) (s split, ways int)

// A split is a line whose forwarded list has been cut out.
type split struct {
	list, peer string
	enclosed   bool   // the list was in parentheses or quotes
	rest       string // the line without the list
}

// beforeRequest returns a line up to the end of its time. The quote that follows is the
// server's own, since it escapes those of clients.
func beforeRequest(text string) string {
	head, _, _ := strings.Cut(text, `] "`)
	return head
}

// listFirst is the layout "list peer - user". The peer is the address before a lone dash.
func listFirst(text string) (s split, ways int) {
	s.rest = text
	head := beforeRequest(text)
	for end := range indexes(head, " - ") {
		start := strings.LastIndexByte(head[:end], ' ') + 1
		if peer := head[start:end]; isPeer(peer) {
			ways++
			s = split{peer: peer, rest: text[start:]}
			s.list, s.enclosed = unenclose(strings.TrimSpace(head[:start]))
		}
	}
	return s, ways
}

// listSecond is the layout "peer (list) - user", with parentheses or quotes.
func listSecond(text string) (s split, ways int) {
	s.rest = text
	peer, head, _ := strings.Cut(beforeRequest(text), " ")
	var ends, endsOfAddresses []int
	for end := range indexes(head, " - ") {
		list, enclosed := unenclose(head[:end])
		if enclosed {
			ends = append(ends, end)
		}
		if enclosed && (list == "-" || isAddress(list)) {
			endsOfAddresses = append(endsOfAddresses, end)
		}
	}
	if len(endsOfAddresses) > 0 {
		ends = endsOfAddresses
	}
	if len(ends) == 0 || !isPeer(peer) {
		return s, 0
	}
	s = split{peer: peer, rest: peer + text[len(peer)+1+ends[0]:]}
	s.list, s.enclosed = unenclose(head[:ends[0]])
	return s, len(ends)
}

// listInPlace is the layout "list - user", in which the list takes the peer's place.
// Templates read that, so it only counts the ways.
func listInPlace(text string) (s split, ways int) {
	_, ways = listFirst(text)
	return split{rest: text}, ways
}

// beginsWithPeer reports whether a line has no list at its start, nor anything that could be one.
func beginsWithPeer(text string) bool {
	s, ways := listFirst(text)
	return ways == 1 && s.list == ""
}

// indexes yields where each occurrence of sep in s begins, even those that overlap.
func indexes(s, sep string) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := 0; ; i++ {
			n := strings.Index(s[i:], sep)
			if i += n; n < 0 || !yield(i) {
				return
			}
		}
	}
}

// unenclose returns s without the parentheses or quotes around it, and whether it had any.
func unenclose(s string) (inside string, enclosed bool) {
	if n := len(s); n >= 2 && (s[0] == '(' && s[n-1] == ')' || s[0] == '"' && s[n-1] == '"') {
		return s[1 : n-1], true
	}
	return s, false
}

// findListLayout returns the layout that the queue shows, or nil, and whether that layout
// has a list apart from the address.
func (r *Reader) findListLayout() (layout listLayout, hasList bool, err error) {
	second := r.weigh(listSecond)
	if second.showsLists() || second.wouldChangeClients() {
		return listSecond, true, nil
	}
	first := r.weigh(listFirst)
	switch {
	case first.showsLists() || first.wouldChangeClients() && first.enclosed:
		return listFirst, true, nil
	case first.wouldChangeClients():
		return nil, false, errHostOrList
	case first.inPlace:
		return listInPlace, false, nil
	}
	return nil, false, nil
}

// evidence is what the lines of a sample have where a layout puts the list.
type evidence struct {
	lists   int // several addresses, or a dash for none
	singles int // one address, which may be a host's or the peer's
	others  int // a name, or nothing

	changed          int // singles that would be the client, as the peer is a trusted proxy
	addresses, peers map[netip.Addr]bool

	enclosed bool // a single was in parentheses or quotes, as no host is
	inPlace  bool // a line had a list as its peer
}

func (r *Reader) weigh(layout listLayout) evidence {
	e := evidence{addresses: map[netip.Addr]bool{}, peers: map[netip.Addr]bool{}}
	// Where the format has the header in another place, only a true list outweighs that.
	elsewhere := slices.Contains(r.fields, forwardedField)
	for _, l := range r.lines.queue {
		s, ways := layout(l.text)
		hop, endsInAddress := lastHop(s.list)
		servesWeb := strings.HasSuffix(s.list, ":80") || strings.HasSuffix(s.list, ":443")
		switch {
		case ways > 1:
		case strings.HasSuffix(s.list, ",") || strings.Contains(s.peer, ","):
			e.inPlace = true
			e.others++
		case endsInAddress && strings.Contains(s.list, ","), s.list == "-" && !elsewhere:
			e.lists++
		case endsInAddress && !servesWeb && !elsewhere:
			e.addSingle(s, hop.Addr, r.proxies.resolver)
		case s.list != "-" && (!endsInAddress || servesWeb):
			e.others++
		}
	}
	return e
}

func (e *evidence) addSingle(s split, address netip.Addr, resolver *httplimit.IPResolver) {
	peer, _ := lastHop(s.peer)
	e.singles++
	e.addresses[address], e.peers[peer.Addr] = true, true
	e.enclosed = e.enclosed || s.enclosed
	if resolver.Key(s.peer, []string{s.list}) != resolver.Key(s.peer, nil) {
		e.changed++
	}
}

// showsLists reports whether more lines speak for the layout than against it. Single addresses
// speak for it if they are more varied than the peers, as clients are and hosts are not.
func (e *evidence) showsLists() bool {
	if len(e.addresses) > len(e.peers) {
		return e.lists+e.singles > e.others
	}
	return e.lists > e.others
}

// wouldChangeClients reports whether most lines would have another client in this layout.
func (e *evidence) wouldChangeClients() bool { return 2*e.changed > e.lists+e.singles+e.others }
