package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
)

// stopSignals are those that ask a command to stop.
func stopSignals() []os.Signal { return []os.Signal{os.Interrupt, syscall.SIGTERM} }

// onSecondSignal returns a context that ends at the second signal to stop. That signal then
// leaves the process time to save, and the third ends it at once.
func onSecondSignal() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.Background())
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, stopSignals()...)
	go func() {
		defer cancel()
		defer signal.Stop(signals)
		for range 2 {
			select {
			case <-signals:
			case <-ctx.Done():
			}
		}
	}()
	return ctx, cancel
}
