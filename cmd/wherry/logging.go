package main

import (
	"context"
	"io"
	"log"
	"log/slog"

	"github.com/go-logr/logr"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/klog/v2"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
)

// maxVerbosity stays below the levels at which client-go logs headers and bodies, and so Secrets.
const maxVerbosity = 6

// withLogging sends every library's log to one place, and returns a context that carries the logger.
func withLogging(ctx context.Context, out io.Writer, verbosity int) context.Context {
	if verbosity == 0 {
		out = untilStopping{out, ctx}
	}
	// The libraries are talkative at level 0, so that is the first step up.
	handler := slog.NewTextHandler(out, &slog.HandlerOptions{Level: slog.Level(1 - min(verbosity, maxVerbosity))})
	logger := logr.FromSlogHandler(handler)
	klog.SetLoggerWithOptions(logger, klog.ContextualLogger(true))
	ctrllog.SetLogger(logger)
	// Most of what the libraries call unhandled is a client that hung up.
	utilruntime.ErrorHandlers = []utilruntime.ErrorHandler{func(_ context.Context, err error, message string, details ...any) {
		logger.Info(message, append(details, "err", err)...)
	}}
	// net/http reports each failed TLS handshake here, which any stranger can cause.
	log.SetFlags(0)
	log.SetOutput(slog.NewLogLogger(handler, slog.LevelInfo).Writer())
	return klog.NewContext(ctx, logger)
}

// untilStopping drops the complaints of parts about being cancelled.
type untilStopping struct {
	out     io.Writer
	running context.Context
}

func (w untilStopping) Write(line []byte) (int, error) {
	if w.running.Err() != nil {
		return len(line), nil
	}
	return w.out.Write(line)
}
