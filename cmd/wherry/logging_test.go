package main

import (
	"io"
	"log/slog"
	"strings"
	"testing"

	"github.com/go-logr/logr"
)

func TestOnlyTroubleIsLoggedByDefault(t *testing.T) {
	var out strings.Builder
	log := logr.FromSlogHandler(calmHandler{slog.NewTextHandler(&out, &slog.HandlerOptions{Level: slog.LevelWarn})}).WithValues("pod", "a")
	log.Error(io.EOF, "Error on socket receive")
	log.Error(io.EOF, "Lost Docker")
	if got := out.String(); strings.Count(got, "\n") != 1 || !strings.Contains(got, "Lost Docker") {
		t.Errorf("the log is:\n%s", got)
	}
}
