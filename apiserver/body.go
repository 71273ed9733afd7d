package apiserver

import (
	"bytes"
	"encoding/json"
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

	"wherry.dev/wherry/apiserver/check"
)

// limitBodies refuses JSON and YAML that nests too deeply, or that outgrows the size limit once its
// aliases are expanded. The YAML library limits the number of nodes that aliases make but not their size,
// so a megabyte could become gigabytes.
func limitBodies(next http.Handler, c *genericapiserver.Config) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		info, _ := request.RequestInfoFrom(r.Context())
		format := strings.ToLower(r.Header.Get("Content-Type"))
		isYAML, isJSON := strings.Contains(format, "yaml"), format == "" || strings.Contains(format, "json")
		if r.ContentLength == 0 || (!isYAML && !isJSON) || info.Subresource == "proxy" {
			next.ServeHTTP(w, r)
			return
		}
		// What is wrong with a body in any other way is for the handler to find.
		head, _ := io.ReadAll(io.LimitReader(r.Body, c.MaxRequestBodyBytes))
		body := extent{depth: check.JSONDepth(head)}
		if isYAML && !json.Valid(head) {
			body = measureYAML(head, int(c.MaxRequestBodyBytes))
		}
		switch {
		case body.size > int(c.MaxRequestBodyBytes):
			err := apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("with its YAML aliases expanded, the body exceeds %d bytes", c.MaxRequestBodyBytes))
			responsewriters.ErrorNegotiated(err, c.Serializer, schema.GroupVersion{}, w, r)
		case body.depth > check.MaxDepth:
			responsewriters.ErrorNegotiated(check.TooDeep(), c.Serializer, schema.GroupVersion{}, w, r)
		default:
			r.Body = io.NopCloser(io.MultiReader(bytes.NewReader(head), r.Body))
			next.ServeHTTP(w, r)
		}
	})
}

type extent struct{ size, depth int }

// measureYAML returns the extent of a document with its aliases expanded. It counts no further than one past limit.
func measureYAML(document []byte, limit int) extent {
	var root yaml.Node
	if yaml.Unmarshal(document, &root) != nil {
		return extent{}
	}
	// An alias always follows its anchor, so each node is measured once. One inside its own anchor counts
	// as nothing here, and is refused by the decoder.
	anchors := map[*yaml.Node]extent{}
	var measure func(*yaml.Node) extent
	measure = func(node *yaml.Node) extent {
		total := anchors[node.Alias]
		total.size += 1 + len(node.Value)
		for _, child := range node.Content {
			part := measure(child)
			total = extent{size: min(total.size+part.size, limit+1), depth: max(total.depth, part.depth)}
		}
		if node.Kind == yaml.MappingNode || node.Kind == yaml.SequenceNode {
			total.depth++
		}
		if node.Anchor != "" {
			anchors[node] = total
		}
		return total
	}
	return measure(&root)
}
