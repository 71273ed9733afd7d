package terminal

import (
	"io"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

func TestEscapeSpellsOutControls(t *testing.T) {
	if got, want := Escape("né \"a\"\x1b[2J\r\n\x9b\u202e"), `né "a"\x1b[2J\r\n\x9b\u202e`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func FuzzEscapeLeavesOnlyGraphics(f *testing.F) {
	f.Add("a\x1b]0;title\a\u009b\xff")
	f.Fuzz(func(t *testing.T, text string) {
		got := Escape(text)
		if !utf8.ValidString(got) || strings.ContainsFunc(got, func(r rune) bool { return !unicode.IsGraphic(r) }) || Escape(got) != got {
			t.Errorf("%q became %q", text, got)
		}
	})
}

func TestConfirmTakesOnlyAClearAnswer(t *testing.T) {
	for input, want := range map[string]struct{ yes, fails bool }{"YES\r\n": {yes: true}, "\nmaybe\nn\n": {}, "\n": {fails: true}} {
		if yes, err := Confirm(t.Context(), strings.NewReader(input), io.Discard, "Sure?"); yes != want.yes || (err != nil) != want.fails {
			t.Errorf("%q gave %v, %v", input, yes, err)
		}
	}
}
