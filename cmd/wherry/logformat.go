package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"sync"
	"time"

	"wherry.dev/wherry/cmd/wherry/terminal"
)

// A logFormat makes a handler that writes the records from a level up.
type logFormat func(io.Writer, slog.Level) slog.Handler

func chooseLogFormat(name string, out io.Writer) (logFormat, error) {
	switch {
	case name == "console", name == "auto" && terminal.Is(out):
		return newConsoleHandler, nil
	case name == "text", name == "auto":
		return func(out io.Writer, level slog.Level) slog.Handler {
			return slog.NewTextHandler(out, &slog.HandlerOptions{Level: level})
		}, nil
	case name == "json":
		return func(out io.Writer, level slog.Level) slog.Handler {
			return slog.NewJSONHandler(out, &slog.HandlerOptions{Level: level})
		}, nil
	}
	return nil, fmt.Errorf("--log-format must be auto, console, text or json, not %q", name)
}

// A consoleHandler leads each line with the time of day and the bare message. A text handler writes the keys.
type consoleHandler struct {
	slog.Handler
	*console
}

type console struct {
	mu   sync.Mutex
	keys bytes.Buffer
	out  io.Writer
}

func newConsoleHandler(out io.Writer, level slog.Level) slog.Handler {
	c := &console{out: out}
	onlyKeys := func(groups []string, a slog.Attr) slog.Attr {
		if len(groups) == 0 && (a.Key == slog.TimeKey || a.Key == slog.LevelKey || a.Key == slog.MessageKey) {
			return slog.Attr{}
		}
		return a
	}
	return consoleHandler{slog.NewTextHandler(&c.keys, &slog.HandlerOptions{Level: level, ReplaceAttr: onlyKeys}), c}
}

func (h consoleHandler) Handle(ctx context.Context, record slog.Record) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.keys.Reset()
	if err := h.Handler.Handle(ctx, record); err != nil {
		return err
	}
	level := "info "
	if record.Level >= slog.LevelWarn {
		level = "ERROR"
	}
	line := fmt.Sprintf("%s %s %s  %s", record.Time.Format(time.TimeOnly), level, terminal.Escape(record.Message), &h.keys)
	_, err := fmt.Fprintln(h.out, strings.TrimSpace(line))
	return err
}

func (h consoleHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return consoleHandler{h.Handler.WithAttrs(attrs), h.console}
}

func (h consoleHandler) WithGroup(name string) slog.Handler {
	return consoleHandler{h.Handler.WithGroup(name), h.console}
}
