package check

import (
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// MaxDepth is how deeply a body or an object may nest. Decoders give up at 10,000 levels, so an object
// near that could be stored and then never be read, listed or deleted. Tracking the owners of its fields
// also takes time by the square of the depth.
const MaxDepth = 1000

// TooDeep is the refusal of what nests beyond MaxDepth.
func TooDeep() error {
	return apierrors.NewBadRequest(fmt.Sprintf("the nesting exceeds the greatest depth, %d levels", MaxDepth))
}

// JSONDepth returns how deeply the objects and arrays of a JSON text nest.
func JSONDepth(text []byte) (deepest int) {
	depth, quoted := 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"':
			quoted = !quoted
		case c == '\\':
			i++
		case quoted:
		case c == '{' || c == '[':
			depth++
			deepest = max(deepest, depth)
		case c == '}' || c == ']':
			depth--
		}
	}
	return deepest
}
