package why

import (
	"fmt"
	"strings"

	"wherry.dev/wherry/cmd/wherry/terminal"
)

// String returns a few lines that are safe to show on a terminal.
func (f Finding) String() string {
	var text strings.Builder
	line := func(format string, args ...any) {
		text.WriteString(terminal.Escape(fmt.Sprintf(format, args...)) + "\n")
	}
	head := strings.Join(f.Path, " > ")
	if f.Alike > 0 {
		head += fmt.Sprintf(" and %d more", f.Alike)
	}
	if f.Namespace != "" {
		head += ", in " + f.Namespace
	}
	line("%s", head)
	line("  Cause: %s", f.Cause)
	for _, logged := range f.Logs {
		line("       | %s", logged)
	}
	line("  Fix:   %s", f.Fix)
	return text.String()
}

// String sets the findings apart with blank lines, and ends with the notes.
func (r Report) String() string {
	var parts []string
	for _, f := range r.Findings {
		parts = append(parts, f.String())
	}
	if len(parts) == 0 {
		parts = append(parts, "Nothing is wrong that the API shows.\n")
	}
	text := strings.Join(parts, "\n")
	for _, note := range r.Notes {
		text += "Note: " + terminal.Escape(note) + "\n"
	}
	return text
}
