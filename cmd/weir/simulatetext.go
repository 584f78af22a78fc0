package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/weir/weir/internal/replay"
)

// maxShown is how many characters of a key or a line the text shows.
const maxShown = 120

// reportText lays out a report for a terminal.
func reportText(r *replay.Report) string {
	var b strings.Builder
	// Numbers are in cells, aligned right. Text follows a line's last cell.
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', tabwriter.AlignRight)
	printf(w, "Replayed %s from %s, %s to %s UTC.\n", counted(r.Requests, "request"), counted(r.Clients, "client"),
		r.Start.Format(time.DateTime), r.End.Format(time.DateTime))
	for _, in := range r.Inputs {
		printf(w, "  %s (%s): %s\n", plain(in.Name), plain(in.Format), counted(in.Requests, "request"))
	}
	if s := r.Suggestion; s != nil {
		printf(w, "\nSuggestion: --rule %q\n  The smallest %s limit that leaves %v%% of clients untouched: it denies nothing to %s of %s.\n",
			s.Rule, s.Algorithm, s.Percent, commas(s.Untouched), commas(r.Clients))
	}

	printf(w, "\nAllowed\tDenied\tClients affected\t  Policy\n")
	for _, p := range r.Policies {
		printf(w, "%s\t%s\t%s\t  %s\n", commas(p.Allowed), withShare(p.Denied, r.Requests), withShare(p.ClientsAffected, r.Clients), plain(p.Name))
	}
	for _, p := range r.Policies {
		writeDenials(w, p)
	}

	printf(w, "\nBusiest seconds:\nRequests\tDenied\t  Time (UTC)\n")
	for _, m := range r.Busiest {
		denied := make([]string, len(m.Denied))
		for i, n := range m.Denied {
			denied[i] = commas(n)
		}
		printf(w, "%s\t%s\t  %s\n", commas(m.Requests), strings.Join(denied, " / "), m.Time.Format(time.DateTime))
	}
	for _, warning := range warnings(r) {
		printf(w, "\n%s\n", warning)
	}
	_ = w.Flush() // a Builder takes everything
	return b.String()
}

func writeDenials(w io.Writer, p replay.Policy) {
	if p.Denied == 0 {
		return
	}
	printf(w, "\nMost denied by %s:\nAllowed\tDenied\t  Client\n", plain(p.Name))
	for _, c := range p.MostDenied {
		printf(w, "%s\t%s\t  %s\n", commas(c.Allowed), commas(c.Denied), excerpt(c.Key))
	}
	if len(p.Rules) > 1 {
		printf(w, "\nDenied\t  Rule\n")
		for _, rule := range p.Rules {
			printf(w, "%s\t  %s\n", commas(rule.Denied), plain(rule.Rule))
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
		printf(&b, "%s: skipped %s", plain(in.Name), counted(in.Unreadable, "unreadable line"))
		if in.TooLong > 0 {
			printf(&b, " (%s too long)", commas(in.TooLong))
		}
		for _, p := range in.Problems {
			printf(&b, "\n  line %d: %s: %s", p.Line, plain(p.Reason), excerpt(p.Text))
		}
		all = append(all, b.String())
	}
	for _, note := range r.Notes {
		all = append(all, plain(note))
	}
	return all
}

// writeJSON also escapes what JSON allows but a terminal would act on.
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

// plain writes what is not printable in s as Go's escapes.
func plain(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		c, n := utf8.DecodeRuneInString(s)
		if c != utf8.RuneError && strconv.IsPrint(c) {
			b.WriteString(s[:n])
		} else {
			b.WriteString(strings.Trim(strconv.Quote(s[:n]), `"`))
		}
		s = s[n:]
	}
	return b.String()
}

func excerpt(s string) string {
	if short := fmt.Sprintf("%.*s", maxShown, s); len(short) < len(s) {
		s = short + "..."
	}
	return plain(s)
}

// commas writes n, which is not negative, in groups of three digits.
func commas(n int64) string {
	if n < 1000 {
		return strconv.FormatInt(n, 10)
	}
	return fmt.Sprintf("%s,%03d", commas(n/1000), n%1000)
}

func counted(n int64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return commas(n) + " " + noun
}

// withShare never rounds a part to none or to all.
func withShare(n, of int64) string {
	share := fmt.Sprintf("%.1f", 100*float64(n)/float64(of))
	switch {
	case share == "0.0" && n > 0:
		share = "<0.1"
	case share == "100.0" && n < of:
		share = ">99.9"
	}
	return fmt.Sprintf("%s (%s%%)", commas(n), share)
}
