package main

import (
	"context"
	"io"
	"log"
	"log/slog"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
)

// withLogging sends every library's log to one place, and returns a context that carries the logger.
func withLogging(ctx context.Context, out io.Writer, verbosity int) context.Context {
	handler := slog.NewTextHandler(out, &slog.HandlerOptions{Level: logLevel{stopping: ctx, verbosity: verbosity}})
	logger := logr.FromSlogHandler(handler)
	klog.SetLoggerWithOptions(logger, klog.ContextualLogger(true))
	ctrllog.SetLogger(logger)
	// net/http reports each failed TLS handshake here, which any stranger can cause.
	log.SetFlags(0)
	log.SetOutput(slog.NewLogLogger(handler, slog.LevelInfo).Writer())
	return klog.NewContext(ctx, logger)
}

type logLevel struct {
	stopping  context.Context
	verbosity int
}

// Level hides the libraries' chatter by default, and their complaints about being cancelled.
func (l logLevel) Level() slog.Level {
	if l.verbosity == 0 && l.stopping.Err() != nil {
		return slog.LevelError + 1
	}
	return slog.Level(1 - l.verbosity)
}
