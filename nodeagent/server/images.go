package server

import (
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/distribution/reference"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/engine"
)

// builtImage describes or sends an image that was built here. One that came from a registry may be private to
// those with its pull secret, and so is not even admitted to exist.
func (s *Server) builtImage(w http.ResponseWriter, r *http.Request) {
	name, digest, wantsArchive := strings.Cut(r.PathValue("image"), "@")
	named, err := reference.ParseDockerRef(name)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	image, err := s.Images.BuiltImage(r.Context(), named.String())
	switch {
	case errors.Is(err, engine.ErrNotFound), err == nil && wantsArchive && digest != image.ID:
		http.Error(w, "no such image was built on this node", http.StatusNotFound)
	case err != nil:
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
	case !wantsArchive:
		writeJSON(w, &cluster.BuiltImage{Digest: image.ID, Architecture: image.Architecture, Tagged: image.Tagged})
	default:
		s.sendImage(w, r, image.ID)
	}
}

func (s *Server) sendImage(w http.ResponseWriter, r *http.Request, id string) {
	archive, err := s.Images.Save(r.Context(), id)
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	defer archive.Close()
	w.Header().Set("Content-Type", "application/x-tar")
	_, _ = io.Copy(w, archive) // The receiver notices what is missing.
}
