package docker

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
)

const (
	manifestFile = "manifest.json"

	// These bound what is remembered of an archive: its names, and the files small enough to be documents.
	mostEntries       = 4096
	mostNameBytes     = 256
	mostDocumentBytes = 4 << 20
	mostKeptBytes     = 32 << 20
	// mostNesting is how far a configuration lies below an index of indexes.
	mostNesting = 3
)

// A manifest is an entry of manifest.json, which every version of Docker writes and reads. It names files of the archive.
type manifest struct {
	Config   string
	RepoTags []string
	Layers   []string
}

// Save implements engine.Images.
func (e *Engine) Save(ctx context.Context, id string) (io.ReadCloser, error) {
	archive, err := e.api().ImageSave(ctx, []string{id})
	return archive, plain(err)
}

// Load implements engine.Images.
func (e *Engine) Load(ctx context.Context, archive io.Reader, digest, ref string) error {
	repacked, pipe := io.Pipe()
	verdict := make(chan error, 1)
	go func() {
		err := repack(pipe, archive, digest, ref)
		pipe.CloseWithError(err)
		verdict <- err
	}()
	reply, err := e.api().ImageLoad(ctx, repacked)
	if err == nil {
		err = readProgress(reply, func(int64, int64) {})
		reply.Close()
	}
	repacked.Close()
	if refusal := <-verdict; refusal != nil && !errors.Is(refusal, io.ErrClosedPipe) {
		return refusal
	}
	return plain(err)
}

// repack passes on the files of an archive under numbers, so that no name, link or tag of the sender's reaches Docker.
// The manifest, without which Docker loads nothing, comes last, and only if the configuration has the digest.
// Docker itself checks each layer against the configuration.
func repack(to io.Writer, from io.Reader, digest, ref string) error {
	in, out := tar.NewReader(from), tar.NewWriter(to)
	c := contents{files: map[string]packed{}, links: map[string]string{}, documents: map[string][]byte{}}
	for entries := 0; ; entries++ {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return fmt.Errorf("reading the archive: %w", err)
		}
		if entries == mostEntries || len(header.Name)+len(header.Linkname) > mostNameBytes {
			return errors.New("the archive has too many files, or too long a name")
		}
		switch name := path.Clean(header.Name); header.Typeflag {
		case tar.TypeSymlink: // A layer that occurs twice.
			c.links[name] = path.Join(path.Dir(name), header.Linkname)
		case tar.TypeReg:
			if c.files[name], err = c.pass(out, in, strconv.Itoa(entries), header.Size); err != nil {
				return fmt.Errorf("reading the archive: %w", err)
			}
		}
	}
	m, err := c.manifest(digest)
	if err != nil {
		return err
	}
	m.RepoTags = []string{ref}
	text, err := json.Marshal([]manifest{m})
	if err == nil {
		_, err = c.pass(out, bytes.NewReader(text), manifestFile, int64(len(text)))
	}
	if err != nil {
		return err
	}
	return out.Close()
}

// contents is what has passed of an archive.
type contents struct {
	files map[string]packed
	links map[string]string
	// documents holds the files that may be JSON, by digest.
	documents map[string][]byte
	kept      int
}

// packed is a file's new name, and its digest if it is a document.
type packed struct{ name, digest string }

func (c *contents) pass(out *tar.Writer, in io.Reader, name string, size int64) (packed, error) {
	file := packed{name: name}
	if err := out.WriteHeader(&tar.Header{Name: name, Size: size, Mode: 0o644}); err != nil {
		return file, err
	}
	if size > mostDocumentBytes {
		_, err := io.Copy(out, in)
		return file, err
	}
	text, err := io.ReadAll(io.TeeReader(in, out))
	if err == nil && c.kept+len(text) <= mostKeptBytes && json.Valid(text) {
		file.digest = fmt.Sprintf("sha256:%x", sha256.Sum256(text))
		c.documents[file.digest], c.kept = text, c.kept+len(text)
	}
	return file, err
}

// manifest returns the sender's, with the files' new names.
func (c *contents) manifest(digest string) (m manifest, _ error) {
	var listed []manifest
	if json.Unmarshal(c.documents[c.files[manifestFile].digest], &listed) != nil || len(listed) != 1 {
		return m, errors.New("the archive is cut short, or does not hold exactly one image")
	}
	config := c.find(listed[0].Config)
	if config.digest == "" || !c.leadsTo(digest, config.digest) {
		return m, fmt.Errorf("the archive holds another image than %s", digest)
	}
	m.Config = config.name
	for _, layer := range listed[0].Layers {
		m.Layers = append(m.Layers, c.find(layer).name)
	}
	if slices.Contains(m.Layers, "") {
		return m, errors.New("the archive lacks a layer")
	}
	return m, nil
}

func (c *contents) find(name string) packed {
	if target, linked := c.links[name]; linked {
		name = target
	}
	return c.files[name]
}

// leadsTo follows an image's id to a configuration. In Docker's own store the two are the same, and in containerd's
// the id is that of a manifest or an index.
func (c *contents) leadsTo(id, config string) bool {
	seen := map[string]bool{}
	for depth, level := 0, []string{id}; depth <= mostNesting; depth++ {
		if slices.Contains(level, config) {
			return true
		}
		var below []string
		for _, digest := range level {
			var document struct {
				Config    struct{ Digest string }
				Manifests []struct{ Digest string }
			}
			if seen[digest] || json.Unmarshal(c.documents[digest], &document) != nil {
				continue
			}
			seen[digest], below = true, append(below, document.Config.Digest)
			for _, m := range document.Manifests {
				below = append(below, m.Digest)
			}
		}
		level = below
	}
	return false
}
