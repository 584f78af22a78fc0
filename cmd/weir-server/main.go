package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	_ "time/tzdata" // calendar rules need zones even where the system has none
)

func main() { os.Exit(run(os.Args[1:], os.Stdout, os.Stderr)) }

// run carries out a command line and returns the exit status.
func run(args []string, stdout, stderr io.Writer) int {
	o, err := parseOptions(args)
	switch {
	case errors.Is(err, flag.ErrHelp):
		_, err = io.WriteString(stdout, help)
	case err != nil:
		_, _ = fmt.Fprintf(stderr, "weir-server: %v\nRun \"weir-server --help\" for usage.\n", err)
		return 2
	case o.version:
		build, _ := debug.ReadBuildInfo()
		_, err = fmt.Fprintln(stdout, "weir-server", build.Main.Version, build.GoVersion)
	default:
		err = o.run(stdout, slog.New(slog.NewTextHandler(stderr, nil)))
	}
	if err != nil {
		_, _ = fmt.Fprintf(stderr, "weir-server: %v\n", err)
		return 1
	}
	return 0
}

func (o *options) run(stdout io.Writer, logger *slog.Logger) error {
	if o.check {
		if _, err := o.readFiles(logger); err != nil {
			return err
		}
		_, err := fmt.Fprintln(stdout, "The files are valid.")
		return err
	}
	// These are caught from the start, so that none ends the process before it has saved.
	stops, hangUps := make(chan os.Signal, 2), make(chan os.Signal, 1)
	signal.Notify(stops, os.Interrupt, syscall.SIGTERM)
	signal.Notify(hangUps, syscall.SIGHUP)
	stopping, stop := context.WithCancel(context.Background())
	hurrying, hurry := context.WithCancel(context.Background())
	go func() {
		<-stops
		stop()
		<-stops
		hurry()
		signal.Stop(stops) // a third ends the process at once
	}()

	s, err := openServer(o, logger)
	if err != nil {
		return err
	}
	return errors.Join(s.serve(stopping, hurrying, hangUps), s.close())
}
