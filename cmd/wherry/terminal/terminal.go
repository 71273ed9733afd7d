// Package terminal holds what the commands need to talk to a person.
package terminal

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

// Is reports whether a reader or writer is a terminal.
func Is(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// Escape spells out each character that could move the cursor, recolour or reorder what a terminal shows.
func Escape(text string) string {
	var safe strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || size > 1) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteToASCII(text[:size]), `"`))
		}
		text = text[size:]
	}
	return safe.String()
}

// Confirm asks until the answer is yes or no. The end of the input is an error, and never an answer.
func Confirm(ctx context.Context, in io.Reader, out io.Writer, question string) (bool, error) {
	for lines := bufio.NewScanner(in); ; {
		fmt.Fprintf(out, "%s [yes/no] ", question)
		// A read cannot be interrupted. The program is about to end if this one is left behind.
		read := make(chan bool, 1)
		go func() { read <- lines.Scan() }()
		select {
		case <-ctx.Done():
			return false, ctx.Err()
		case ok := <-read:
			if !ok {
				fmt.Fprintln(out)
				return false, io.ErrUnexpectedEOF
			}
		}
		switch strings.ToLower(strings.TrimSpace(lines.Text())) {
		case "y", "yes":
			return true, nil
		case "n", "no":
			return false, nil
		}
	}
}
