// Package atomicfile replaces files so that a reader, or a crash, finds the old content or the new.
package atomicfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Write durably replaces the file at path. The content is never readable beyond mode, not even briefly.
func Write(path string, data []byte, mode fs.FileMode) error {
	return Stream(path, mode, func(file *os.File) error {
		_, err := file.Write(data)
		return err
	})
}

// Stream is Write for content that a function writes. If that fails, the file stays as it was.
func Stream(path string, mode fs.FileMode, write func(*os.File) error) error {
	dir := filepath.Dir(path)
	file, err := os.CreateTemp(dir, TempPrefix+"*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	if err := errors.Join(write(file), file.Chmod(mode), file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return err
	}
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

// TempPrefix starts the name of a file that a crash can leave beside the one being written.
const TempPrefix = ".wherry-tmp-"
