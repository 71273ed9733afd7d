package apiserver

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strings"

	"go.yaml.in/yaml/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/endpoints/request"
	genericapiserver "k8s.io/apiserver/pkg/server"
)

// limitAliases holds a YAML body to the size limit also once its aliases are expanded. The YAML library
// limits the number of nodes that aliases make but not their size, so a megabyte could become gigabytes.
func limitAliases(next http.Handler, c *genericapiserver.Config) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		info, _ := request.RequestInfoFrom(r.Context())
		if !strings.Contains(strings.ToLower(r.Header.Get("Content-Type")), "yaml") || info.Subresource == "proxy" {
			next.ServeHTTP(w, r)
			return
		}
		// What is wrong with a body in any other way is for the handler to find.
		head, _ := io.ReadAll(io.LimitReader(r.Body, c.MaxRequestBodyBytes))
		if expandsBeyond(head, int(c.MaxRequestBodyBytes)) {
			err := apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("with its YAML aliases expanded, the body exceeds %d bytes", c.MaxRequestBodyBytes))
			responsewriters.ErrorNegotiated(err, c.Serializer, schema.GroupVersion{}, w, r)
			return
		}
		r.Body = io.NopCloser(io.MultiReader(bytes.NewReader(head), r.Body))
		next.ServeHTTP(w, r)
	})
}

func expandsBeyond(document []byte, limit int) bool {
	var root yaml.Node
	if !bytes.ContainsRune(document, '&') || yaml.Unmarshal(document, &root) != nil {
		return false
	}
	// An alias always follows its anchor, so each node is measured once. One inside its own anchor counts
	// as nothing here, and is refused by the decoder.
	anchors := map[*yaml.Node]int{}
	var size func(*yaml.Node) int
	size = func(node *yaml.Node) int {
		total := 1 + len(node.Value) + anchors[node.Alias]
		for _, child := range node.Content {
			total = min(total+size(child), limit+1)
		}
		if node.Anchor != "" {
			anchors[node] = total
		}
		return total
	}
	return size(&root) > limit
}
