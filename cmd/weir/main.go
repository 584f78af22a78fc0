package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	_ "time/tzdata" // calendar rules need zones even where the system has none
)

// A command is one subcommand. Its run returns flag.ErrHelp to have help
// printed, and a usageError for a mistake in args.
type command struct {
	name, summary, help string
	run                 func(ctx context.Context, args []string, stdout, stderr io.Writer) error
}

func commands() []command {
	return []command{
		{"proxy", "limit HTTP requests for each client, in front of a server", proxyHelp, runProxy},
		{"simulate", "try limits on access logs, and see who would be refused", simulateHelp, runSimulate},
		{"version", "print the version", versionHelp, runVersion},
	}
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), stopSignals()...)
	context.AfterFunc(ctx, stop) // a second signal ends the process, unless the command asks for it
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// run carries out a command line and returns the exit status.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	if len(args) == 0 {
		printf(stderr, "%s", overview())
		return 2
	}
	if slices.Contains([]string{"help", "-h", "-help", "--help"}, args[0]) {
		if len(args) == 1 {
			printf(stdout, "%s", overview())
			return 0
		}
		args = []string{args[1], "--help"}
	}
	for _, c := range commands() {
		if c.name == args[0] || c.name == "version" && args[0] == "--version" {
			return c.report(c.run(ctx, args[1:], stdout, stderr), stdout, stderr)
		}
	}
	printf(stderr, "weir: unknown command %q\n\n%s", args[0], overview())
	return 2
}

// report prints the outcome of c's run and returns the exit status.
func (c command) report(err error, stdout, stderr io.Writer) int {
	if err == nil {
		return 0
	}
	if errors.Is(err, flag.ErrHelp) {
		printf(stdout, "%s", c.help)
		return 0
	}
	printf(stderr, "weir %s: %s\n", c.name, strings.TrimPrefix(err.Error(), "weir: "))
	if errors.As(err, new(usageError)) {
		printf(stderr, "Run \"weir help %s\" for usage.\n", c.name)
		return 2
	}
	return 1
}

func overview() string {
	var b strings.Builder
	b.WriteString("Weir is a per-key rate limiter.\n\nUsage: weir COMMAND [flags]\n\nCommands:\n")
	for _, c := range commands() {
		printf(&b, "  %-10s%s\n", c.name, c.summary)
	}
	b.WriteString("\nRun \"weir help COMMAND\" for a command's flags.\n")
	return b.String()
}

// printf writes a message and ignores errors, since there is nowhere to report
// them.
func printf(w io.Writer, format string, args ...any) { _, _ = fmt.Fprintf(w, format, args...) }
