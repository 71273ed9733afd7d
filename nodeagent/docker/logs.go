package docker

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"iter"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"

	"wherry.dev/wherry/nodeagent/engine"
)

const (
	// A follower looks for new lines often while they come, and less often when they do not.
	firstLogPoll = 5 * time.Millisecond
	lastLogPoll  = 200 * time.Millisecond

	logTimeLayout = "2006-01-02T15:04:05.000000000Z07:00"
)

// Logs implements engine.Streams. It reads the log's files itself, since Docker's own reader repeats lines at a
// rotation, and counts and stamps each 16 KiB piece of a long line as a line.
func (e *Engine) Logs(ctx context.Context, id string, opts engine.LogOptions, stdout, stderr io.Writer) error {
	c, err := e.Inspect(ctx, id)
	if err != nil || c.LogPath == "" {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var ended chan error
	if opts.Follow && c.State == engine.Running {
		ended = make(chan error, 1)
		go func() {
			// Docker has written all of a container's output by the time it reports its exit.
			exit := e.api().ContainerWait(ctx, id, client.ContainerWaitOptions{Condition: container.WaitConditionNotRunning})
			select {
			case <-exit.Result:
				ended <- nil
			case err := <-exit.Error:
				ended <- unlessGone(err)
			}
		}()
	}
	return copyLog(ctx, c.LogPath, &logPrinter{LogOptions: opts, stdout: stdout, stderr: stderr}, ended)
}

// A logEntry is one line of a file of the json-file driver: a line of output, or a piece of a long one.
type logEntry struct {
	Log, Stream string
	Time        time.Time
}

// parseEntry fails on what a power cut may leave in a file.
func parseEntry(line []byte) (e logEntry, ok bool) {
	err := json.Unmarshal(line, &e)
	return e, err == nil && e.Log != ""
}

func (e logEntry) endsLine() bool { return strings.HasSuffix(e.Log, "\n") }

type logPrinter struct {
	engine.LogOptions
	stdout, stderr io.Writer
	// midLine is kept for each stream, standard error being true.
	midLine map[bool]bool
}

func (p *logPrinter) print(line []byte) error {
	e, ok := parseEntry(line)
	out, isErr := p.stdout, e.Stream == "stderr"
	if isErr {
		out = p.stderr
	}
	if !ok || out == nil || e.Time.Before(p.Since) {
		return nil
	}
	text := e.Log
	if p.Timestamps && !p.midLine[isErr] {
		text = e.Time.Format(logTimeLayout) + " " + text
	}
	if p.midLine == nil {
		p.midLine = map[bool]bool{}
	}
	p.midLine[isErr] = !e.endsLine()
	_, err := io.WriteString(out, text)
	return err
}

// copyLog prints a log. Given a channel, it follows the log until that says the writer has ended.
func copyLog(ctx context.Context, path string, p *logPrinter, ended <-chan error) error {
	files, err := openLog(path)
	defer func() { closeAll(files) }()
	if err != nil {
		return err
	}
	if p.TailLines != nil {
		if err := seekTail(files, *p.TailLines); err != nil {
			return err
		}
	}
	lines := bufio.NewReaderSize(nil, 64<<10)
	for poll := firstLogPoll; ; {
		// Every file but the last has been rotated away, and so will not grow.
		for _, f := range files {
			printed, err := printLines(ctx, lines, f, p)
			if err != nil {
				return err
			} else if printed {
				poll = firstLogPoll
			}
		}
		if ended == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case err := <-ended:
			if ended = nil; err != nil {
				return err
			}
		case <-time.After(poll):
			poll = min(2*poll, lastLogPoll)
		}
		if files, err = advance(path, files); err != nil {
			return err
		}
	}
}

// printLines prints the whole lines from a file's offset on, and leaves the offset after the last of them.
func printLines(ctx context.Context, lines *bufio.Reader, f *os.File, p *logPrinter) (printed bool, _ error) {
	for lines.Reset(f); ctx.Err() == nil; printed = true {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			_, err = f.Seek(-int64(len(line)), io.SeekCurrent)
			return printed, err
		} else if err == nil {
			err = p.print(line)
		}
		if err != nil {
			return printed, err
		}
	}
	return printed, ctx.Err()
}

// openLog returns a log's files, oldest first. A rotation renames each to the next higher number, so going that way
// may meet a file twice or meet a gap, but misses none. One that is met late may be newer than those before it, if
// several rotations came between, so the listing is repeated until the newest file stays the same throughout.
func openLog(path string) ([]*os.File, error) {
	for {
		before, _ := os.Stat(path)
		files, err := openNumbered(path)
		if after, _ := os.Stat(path); err != nil || before == nil && after == nil || os.SameFile(before, after) {
			return files, err
		}
		closeAll(files)
	}
}

func openNumbered(path string) ([]*os.File, error) {
	var files []*os.File
	for n, gaps := 0, 0; gaps < 2; n++ {
		name := path
		if n > 0 {
			name += "." + strconv.Itoa(n)
		}
		switch f, err := os.Open(name); {
		case errors.Is(err, fs.ErrNotExist):
			gaps++
		case err != nil:
			return files, err
		case indexOf(files, f) >= 0:
			f.Close()
		default:
			files, gaps = slices.Insert(files, 0, f), 0
		}
	}
	return files, nil
}

// advance returns the last of the files, still at its offset, and those that have come after it.
func advance(path string, files []*os.File) ([]*os.File, error) {
	kept := files[max(len(files)-1, 0):]
	closeAll(files[:len(files)-len(kept)])
	if len(kept) == 0 {
		return openLog(path)
	}
	if info, err := os.Stat(path); err == nil && isFile(kept[0], info) {
		return kept, nil
	}
	// If it is no longer among them, the reader has fallen so far behind that all are newer.
	present, err := openLog(path)
	seen := indexOf(present, kept[0]) + 1
	closeAll(present[:seen])
	return append(kept, present[seen:]...), err
}

func isFile(f *os.File, info fs.FileInfo) bool {
	own, err := f.Stat()
	return err == nil && os.SameFile(own, info)
}

func indexOf(files []*os.File, f *os.File) int {
	info, err := f.Stat()
	return slices.IndexFunc(files, func(other *os.File) bool { return err == nil && isFile(other, info) })
}

func closeAll(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}

// seekTail sets the files' offsets so that only the last lines remain to be read. An unfinished line counts as one.
func seekTail(files []*os.File, lines int64) error {
	count, found := int64(0), false
	for _, f := range slices.Backward(files) {
		size, err := f.Seek(0, io.SeekEnd)
		if err != nil {
			return err
		} else if found {
			continue
		}
		var offset int64
		for end, line := range linesBackward(f, size) {
			if e, ok := parseEntry(line); ok && (count == 0 || e.endsLine()) {
				if found = count == lines; found {
					offset = end
					break
				}
				count++
			}
		}
		if _, err := f.Seek(offset, io.SeekStart); err != nil {
			return err
		}
	}
	return nil
}

// linesBackward yields each line with the offset of its end, from the last to the first.
func linesBackward(r io.ReaderAt, size int64) iter.Seq2[int64, []byte] {
	return func(yield func(int64, []byte) bool) {
		var held []byte // It starts at offset size.
		for size > 0 || len(held) > 0 {
			start := bytes.LastIndexByte(held[:max(len(held)-1, 0)], '\n') + 1
			if start == 0 && size > 0 {
				block := make([]byte, min(size, 32<<10))
				size -= int64(len(block))
				if _, err := r.ReadAt(block, size); err != nil {
					return // The forward read will meet it too, and report it.
				}
				held = append(block, held...)
			} else if !yield(size+int64(len(held)), held[start:]) {
				return
			} else {
				held = held[:start]
			}
		}
	}
}
