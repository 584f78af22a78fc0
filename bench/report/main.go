// Command report reads the output of the comparison on standard input. It
// prints the medians as Markdown, the contests that a peer wins, and weir's
// standing against its targets. It can also draw a chart.
package main

import (
	"flag"
	"fmt"
	"io"
	"os"
)

func main() {
	chartPath := flag.String("chart", "", "write a chart in SVG to this `file`")
	flag.Parse()
	if err := report(os.Stdout, os.Stdin, *chartPath); err != nil {
		fmt.Fprintln(os.Stderr, "report:", err)
		os.Exit(1)
	}
}

func report(w io.Writer, r io.Reader, chartPath string) error {
	res, err := read(r)
	if err != nil {
		return err
	}
	if _, err := io.WriteString(w, res.medians()+res.remote()+res.losses()+res.targets()); err != nil || chartPath == "" {
		return err
	}
	return os.WriteFile(chartPath, []byte(res.chart()), 0o644)
}
