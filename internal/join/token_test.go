package join

import (
	"strings"
	"testing"
)

func FuzzOnlyWholeTokensAreRead(f *testing.F) {
	whole := NewToken([]byte("ca")).Text()
	if _, err := ParseToken(whole + "\r\n"); err != nil {
		f.Fatalf("a pasted token is refused: %v", err)
	}
	for _, seed := range []string{whole, whole[:len(whole)-1], whole + "0", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if token, err := ParseToken(text); err == nil && (token.Text() != strings.TrimSpace(text) || len(token.Text()) != len(whole)) {
			t.Errorf("%q is read as %q", text, token.Text())
		}
	})
}
