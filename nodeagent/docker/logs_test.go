package docker

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

var logEpoch = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// logFile writes as the json-file driver does, except that it deletes no old file.
type logFile struct {
	path      string
	rotations int
}

func (l *logFile) add(text string) error {
	line, _ := json.Marshal(map[string]string{"log": text, "stream": "stdout", "time": logEpoch.Format(time.RFC3339Nano)})
	f, err := os.OpenFile(l.path, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	// A reader may see half of a write.
	if _, err = f.Write(line[:9]); err == nil {
		_, err = f.Write(append(line[9:], '\n'))
	}
	return err
}

func (l *logFile) rotate() error {
	for n := l.rotations; n > 0; n-- {
		if err := os.Rename(fmt.Sprint(l.path, ".", n), fmt.Sprint(l.path, ".", n+1)); err != nil {
			return err
		}
	}
	l.rotations++
	if err := os.Rename(l.path, l.path+".1"); err != nil {
		return err
	}
	return os.WriteFile(l.path, nil, 0o600)
}

func TestTailCountsAndStampsWholeLines(t *testing.T) {
	dir, run := t.TempDir(), 0
	rapid.Check(t, func(t *rapid.T) {
		run++
		log, all := &logFile{path: filepath.Join(dir, fmt.Sprint(run, "-log"))}, ""
		for n, piece := range rapid.SliceOfN(rapid.SampledFrom([]string{"\n", "a\n", `b\n`, strings.Repeat("c", 40_000)}), 0, 12).Draw(t, "pieces") {
			err := log.add(piece)
			if all += piece; err == nil && n%5 == 4 {
				err = log.rotate()
			}
			if err != nil {
				t.Fatal(err)
			}
		}
		var want []string
		for line := range strings.Lines(all) {
			want = append(want, "2026-01-01T00:00:00.000000000Z "+line)
		}
		tail := rapid.IntRange(0, 12).Draw(t, "tail")
		var got strings.Builder
		err := copyLog(context.Background(), log.path, &logPrinter{TailLines: new(int64(tail)), Timestamps: true, stdout: &got}, nil)
		if want := strings.Join(want[max(len(want)-tail, 0):], ""); got.String() != want || err != nil {
			t.Fatalf("got %.200q (%v), want %.200q", got.String(), err, want)
		}
	})
}

func TestFollowerGetsEachLineOnceAcrossRotations(t *testing.T) {
	log, ended := &logFile{path: filepath.Join(t.TempDir(), "log")}, make(chan error, 1)
	var want, got strings.Builder
	go func() {
		var err error
		for n := 0; n < 3000 && err == nil; n++ {
			fmt.Fprintln(&want, n)
			if err = log.add(fmt.Sprintln(n)); err == nil && n%100 == 99 {
				err = log.rotate()
			}
		}
		ended <- err
	}()
	if err := copyLog(t.Context(), log.path, &logPrinter{stdout: &got}, ended); err != nil {
		t.Fatal(err)
	}
	if got.String() != want.String() {
		t.Errorf("got %d lines, want each of 3000 in order", strings.Count(got.String(), "\n"))
	}
}

func FuzzDamagedLog(f *testing.F) {
	f.Add([]byte("\x00\x00{\"log\": 1}\n{\"log\":\"cut"))
	f.Fuzz(func(t *testing.T, damage []byte) {
		log := &logFile{path: filepath.Join(t.TempDir(), "log")}
		if err := os.WriteFile(log.path, append(damage, '\n'), 0o600); err != nil {
			t.Fatal(err)
		}
		var got strings.Builder
		err := log.add("after\n")
		if err == nil {
			err = copyLog(t.Context(), log.path, &logPrinter{TailLines: new(int64(2)), stdout: &got}, nil)
		}
		if !strings.HasSuffix(got.String(), "after\n") || err != nil {
			t.Errorf("got %q (%v), want the line after the damage", got.String(), err)
		}
	})
}
