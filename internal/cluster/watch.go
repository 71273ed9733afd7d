package cluster

import (
	"net/url"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
)

// AsksToWatch reports whether a URL's query asks for a watch. Few do, and the others are not parsed.
func AsksToWatch(u *url.URL) (watch bool) {
	if strings.Contains(u.RawQuery, "watch=") {
		_ = runtime.Convert_Slice_string_To_bool(new(u.Query()["watch"]), &watch, nil) // It cannot fail.
	}
	return watch
}
