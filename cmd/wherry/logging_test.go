package main

import (
	"io"
	"log/slog"
	"regexp"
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

func TestLogFormats(t *testing.T) {
	for name, want := range map[string]string{
		"console": `^\d\d:\d\d:\d\d ERROR Lost\\nDocker  pod=a err=EOF\n$`,
		"auto":    `^time=\S+ level=ERROR msg="Lost\\nDocker" pod=a err=EOF\n$`,
		"json":    `^\{"time":"\S+","level":"ERROR","msg":"Lost\\nDocker","pod":"a","err":"EOF"\}\n$`,
	} {
		var out strings.Builder
		format, err := chooseLogFormat(name, &out)
		if err != nil {
			t.Fatal(err)
		}
		logr.FromSlogHandler(format(&out, slog.LevelWarn)).WithValues("pod", "a").Error(io.EOF, "Lost\nDocker")
		if !regexp.MustCompile(want).MatchString(out.String()) {
			t.Errorf("%s wrote %q", name, out.String())
		}
	}
	if _, err := chooseLogFormat("xml", io.Discard); err == nil {
		t.Error("an unknown format was taken")
	}
}
