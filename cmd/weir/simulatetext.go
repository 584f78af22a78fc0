package main

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf16"

	"github.com/weir/weir/internal/show"
	"github.com/weir/weir/internal/simulate/replay"
)

// maxShown is how many characters of a key or a line the text shows.
const maxShown = 120

// reportText lays out a report for a terminal.
func reportText(r *replay.Report) string {
	var b strings.Builder
	// Numbers are in cells, aligned right. Text follows a line's last cell.
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', tabwriter.AlignRight)
	printf(w, "Replayed %s from %s, %s to %s UTC.\n", show.Count(r.Requests, "request"), show.Count(r.Clients, "client"),
		r.Start.Format(time.DateTime), r.End.Format(time.DateTime))
	for _, in := range r.Inputs {
		printf(w, "  %s (%s): %s\n", show.Text(in.Name), show.Text(in.Reading()), show.Count(in.Requests, "request"))
	}
	if s := r.Suggestion; s != nil {
		printf(w, "\nSuggestion: --rule %q\n  The smallest %s limit that leaves %v%% of clients untouched: it denies nothing to %s of %s.\n",
			s.Rule, s.Algorithm, s.Percent, show.Number(s.Untouched), show.Number(r.Clients))
	}

	printf(w, "\nAllowed\tDenied\tClients affected\t  Policy\n")
	for _, p := range r.Policies {
		printf(w, "%s\t%s\t%s\t  %s\n", show.Number(p.Allowed), withShare(p.Denied, r.Requests), withShare(p.ClientsAffected, r.Clients), show.Text(p.Name))
	}
	for _, p := range r.Policies {
		writeLimits(w, p)
		writeDenials(w, p)
	}

	printf(w, "\nBusiest seconds:\nRequests\tDenied\t  Time (UTC)\n")
	for _, m := range r.Busiest {
		denied := make([]string, len(m.Denied))
		for i, n := range m.Denied {
			denied[i] = show.Number(n)
		}
		printf(w, "%s\t%s\t  %s\n", show.Number(m.Requests), strings.Join(denied, " / "), m.Time.Format(time.DateTime))
	}
	for _, warning := range warnings(r) {
		printf(w, "\n%s\n", warning)
	}
	if hidesText(r) {
		printf(w, "\nText that may be a credential is hidden; --show-keys shows it.\n")
	}
	_ = w.Flush() // a Builder takes everything
	return b.String()
}

// hidesText reports whether a report has a digest in place of a key, or a line without its words.
func hidesText(r *replay.Report) bool {
	if !r.Inputs[0].Hidden {
		return false
	}
	isDigest := func(c replay.Client) bool { return strings.Contains(c.Key, "key:") }
	hides := func(p replay.Policy) bool { return p.Invalid > 0 || slices.ContainsFunc(p.MostDenied, isDigest) }
	return r.Unreadable > 0 || slices.ContainsFunc(r.Policies, hides)
}

// writeLimits writes the outcome for each limit of a policy file, and under it for each rule.
func writeLimits(w io.Writer, p replay.Policy) {
	if len(p.Limits) == 0 {
		return
	}
	printf(w, "\nLimits of %s:\nAllowed\tDenied\t  Limit\n", show.Text(p.Name))
	for _, l := range p.Limits {
		row := func(allowed string, denied, wouldDeny int64, text string) {
			if l.Shadow {
				text += " (shadow: would deny " + show.Number(wouldDeny) + ")"
			}
			printf(w, "%s\t%s\t  %s\n", allowed, show.Number(denied), text)
		}
		row(show.Number(l.Allowed), l.Denied, l.WouldDeny, show.Text(l.Name))
		for _, rule := range l.Rules {
			row("", rule.Denied, rule.WouldDeny, "  "+show.Text(rule.Rule))
		}
		if l.Banned > 0 {
			row("", l.Banned, 0, "  while banned")
		}
	}
	if p.Invalid > 0 {
		printf(w, "\t\t  and %s\n", show.Count(p.Invalid, "invalid request"))
	}
}

func writeDenials(w io.Writer, p replay.Policy) {
	if p.Denied == 0 {
		return
	}
	printf(w, "\nMost denied by %s:\nAllowed\tDenied\t  Client\n", show.Text(p.Name))
	for _, c := range p.MostDenied {
		printf(w, "%s\t%s\t  %s\n", show.Number(c.Allowed), show.Number(c.Denied), excerpt(c.Key))
	}
	if len(p.Rules) > 1 {
		printf(w, "\nDenied\t  Rule\n")
		for _, rule := range p.Rules {
			printf(w, "%s\t  %s\n", show.Number(rule.Denied), show.Text(rule.Rule))
		}
	}
}

// warnings says what the totals leave out.
func warnings(r *replay.Report) (all []string) {
	for _, in := range r.Inputs {
		if in.Unreadable == 0 {
			continue
		}
		var b strings.Builder
		printf(&b, "%s: skipped %s", show.Text(in.Name), show.Count(in.Unreadable, "unreadable line"))
		if in.TooLong > 0 {
			printf(&b, " (%s too long)", show.Number(in.TooLong))
		}
		for _, p := range in.Problems {
			printf(&b, "\n  line %d: %s: %s", p.Line, show.Text(p.Reason), excerpt(p.Text))
		}
		all = append(all, b.String())
	}
	for _, note := range r.Notes {
		all = append(all, show.Text(note))
	}
	return all
}

// writeJSON writes the report as JSON. It also escapes characters that JSON
// allows but a terminal would interpret.
func writeJSON(w io.Writer, r *replay.Report) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	var b strings.Builder
	for _, c := range string(text) {
		if strconv.IsPrint(c) {
			b.WriteRune(c)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, c) {
			printf(&b, `\u%04x`, unit)
		}
	}
	_, err = fmt.Fprintln(w, b.String())
	return err
}

func excerpt(s string) string {
	if short := fmt.Sprintf("%.*s", maxShown, s); len(short) < len(s) {
		s = short + "..."
	}
	return show.Text(s)
}

func withShare(n, of int64) string { return fmt.Sprintf("%s (%s)", show.Number(n), show.Share(n, of)) }
