package backup

import (
	"archive/tar"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"wherry.dev/wherry/internal/datadir"
)

// A Sink takes the content of an archive as it is read. Any of its fields may be unset.
type Sink struct {
	Begin   func(manifest Manifest, keys []byte) error
	Records func([]Record) error
	// Volumes is an empty folder for the volumes' files.
	Volumes string
}

// ErrDamaged is the cause when an archive is not as it was written.
var ErrDamaged = errors.New("it is damaged, or is not a backup of Wherry")

func damaged(cause error) error { return fmt.Errorf("%w (%w)", ErrDamaged, cause) }

// Verify reads a whole archive, and changes nothing.
func Verify(r io.Reader) (Manifest, error) { return Sink{}.Read(r) }

// Read can tell only at the end that an archive is whole, so Verify it first.
func (s Sink) Read(r io.Reader) (manifest Manifest, err error) {
	compressed, err := gzip.NewReader(r)
	if err != nil {
		return manifest, damaged(err)
	}
	sum := sha256.New()
	archive := tar.NewReader(io.TeeReader(compressed, sum))
	var keys json.RawMessage
	if err := nextJSON(archive, manifestEntry, &manifest); err != nil {
		return manifest, err
	}
	if manifest.Format < 1 || manifest.Format > datadir.Format {
		return manifest, fmt.Errorf("it has format %d, and this wherry reads up to %d: upgrade wherry", manifest.Format, datadir.Format)
	}
	if err := nextJSON(archive, keysEntry, &keys); err != nil {
		return manifest, err
	}
	if s.Begin != nil {
		if err := s.Begin(manifest, keys); err != nil {
			return manifest, err
		}
	}
	files, err := newUnpacker(s.Volumes)
	if err != nil {
		return manifest, err
	}
	defer files.close()
	for {
		header, err := archive.Next()
		if err != nil {
			return manifest, damaged(err)
		}
		switch {
		case header.Name == checksumEntry:
			want := fmt.Sprintf("%x", sum.Sum(nil))
			// Reading to the end has gzip check its own sum too.
			stored, err := io.ReadAll(io.LimitReader(archive, int64(len(want))+1))
			if _, rest := io.Copy(io.Discard, compressed); err != nil || rest != nil || string(stored) != want {
				return manifest, damaged(errors.Join(errors.New("the checksum does not match"), err, rest))
			}
			return manifest, files.finish()
		case strings.HasPrefix(header.Name, statePrefix):
			var page []Record
			if err = decode(archive, &page); err == nil && s.Records != nil {
				err = s.Records(page)
			}
		case strings.HasPrefix(header.Name, volumesPrefix):
			err = files.add(header, archive)
		default:
			err = damaged(fmt.Errorf("it has an entry %q", header.Name))
		}
		if err != nil {
			return manifest, err
		}
	}
}

func nextJSON(archive *tar.Reader, name string, into any) error {
	if header, err := archive.Next(); err != nil {
		return damaged(err)
	} else if header.Name != name {
		return damaged(fmt.Errorf("it lacks %s", name))
	}
	return decode(archive, into)
}

func decode(entry io.Reader, into any) error {
	if err := json.NewDecoder(io.LimitReader(entry, maxEntryBytes)).Decode(into); err != nil {
		return damaged(err)
	}
	return nil
}
