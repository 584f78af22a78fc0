// Package page shows the report of a replay as one self-contained HTML page.
package page

import (
	_ "embed" // for the template
	"fmt"
	"html/template"
	"io"

	"github.com/weir/weir/internal/show"
	"github.com/weir/weir/internal/simulate/replay"
)

//go:embed page.html
var source string

// A view is what the template shows.
type view struct {
	*replay.Report
	Charts []chart // for each policy; none if there were no requests
}

// Write writes r as a page that has no script and loads nothing.
func Write(w io.Writer, r *replay.Report) error {
	t, err := template.New("page").Funcs(template.FuncMap{
		"text": show.Text, "clip": clip, "number": show.Number, "count": show.Count, "share": show.Share, "when": when,
		"add": func(a, b int64) int64 { return a + b },
		"nth": func(i int) int { return i + 1 },
	}).Parse(source)
	if err == nil {
		err = t.Execute(w, view{r, charts(r)})
	}
	if err != nil {
		return fmt.Errorf("writing the page: %w", err)
	}
	return nil
}
