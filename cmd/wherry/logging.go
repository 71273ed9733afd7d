package main

import (
	"context"
	"io"
	"log"
	"log/slog"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/klog/v2"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
)

// maxVerbosity stays below the levels at which client-go logs headers and bodies, and so Secrets.
const maxVerbosity = 6

// withLogging sends every library's log to one place, and returns a context that carries the logger.
func withLogging(ctx context.Context, out io.Writer, format logFormat, verbosity int) context.Context {
	if verbosity == 0 {
		out = untilStopping{out, ctx}
	}
	// The libraries are talkative at level 0, so that is the first step up.
	handler := format(out, slog.Level(1-min(verbosity, maxVerbosity)))
	logger := logr.FromSlogHandler(calmHandler{handler})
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

// routine starts the messages that libraries log as errors when a stream ends, a stranger knocks, or an
// APIService is down, which its status shows.
var routine = []string{"Error on socket receive", "Error proxying data", "Unable to authenticate the request", "error resolving "}

// calmHandler shows routine messages only from -v 1.
type calmHandler struct{ slog.Handler }

func (h calmHandler) Handle(ctx context.Context, record slog.Record) error {
	if slices.ContainsFunc(routine, func(start string) bool { return strings.HasPrefix(record.Message, start) }) {
		if record.Level = slog.LevelInfo; !h.Enabled(ctx, record.Level) {
			return nil
		}
	}
	return h.Handler.Handle(ctx, record)
}

func (h calmHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return calmHandler{h.Handler.WithAttrs(attrs)}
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
