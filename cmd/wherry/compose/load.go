package compose

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"strings"

	"github.com/compose-spec/compose-go/v2/cli"
	"github.com/compose-spec/compose-go/v2/consts"
	"github.com/compose-spec/compose-go/v2/loader"
	"github.com/compose-spec/compose-go/v2/types"
)

// Source says where a project is, in the terms of docker compose. The zero value looks in the working folder.
type Source struct {
	Files, EnvFiles, Profiles []string
	Name, Dir                 string
}

// Load reads a project, with its variables resolved from the environment and the env files.
func Load(ctx context.Context, s Source) (*types.Project, error) {
	// An env file may name the Compose files, and their folder may hold the env file.
	options, err := cli.NewProjectOptions(s.Files,
		cli.WithWorkingDirectory(s.Dir), cli.WithOsEnv, cli.WithEnvFiles(s.EnvFiles...), cli.WithDotEnv,
		cli.WithConfigFileEnv, cli.WithDefaultConfigPath, cli.WithEnvFiles(s.EnvFiles...), cli.WithDotEnv,
	)
	if err != nil {
		return nil, err
	}
	if len(options.ConfigPaths) == 0 {
		return nil, errors.New("there is no compose.yaml here or in a folder above: name the file with -f")
	}
	dir, err := options.GetWorkingDir()
	if err != nil {
		return nil, err
	}
	files, err := options.ReadConfigFiles(ctx, dir, options)
	if err != nil {
		return nil, err
	}
	for i, file := range files.ConfigFiles {
		files.ConfigFiles[i].Content = withoutEmptyDocuments(file.Content)
	}
	files.Environment = options.Environment
	return loader.LoadWithContext(ctx, *files, func(o *loader.Options) {
		// The file's own name key comes between these two.
		given := cmp.Or(s.Name, options.Environment[consts.ComposeProjectName])
		o.SetProjectName(cmp.Or(given, loader.NormalizeProjectName(filepath.Base(dir))), given != "")
		if o.Profiles = s.Profiles; len(s.Profiles) == 0 {
			o.Profiles = strings.Fields(strings.ReplaceAll(options.Environment[consts.ComposeProfiles], ",", " "))
		}
	})
}

// withoutEmptyDocuments turns the marker of each empty YAML document, which compose-go refuses, into a comment.
func withoutEmptyDocuments(text []byte) []byte {
	text = bytes.Clone(text)
	isBlank := func(rest []byte) bool { rest = bytes.TrimSpace(rest); return len(rest) == 0 || rest[0] == '#' }
	var marker []byte // It starts the present document, while that is empty.
	for line := range bytes.Lines(bytes.TrimPrefix(text, []byte("\ufeff"))) {
		if rest, ok := bytes.CutPrefix(line, []byte("---")); ok && isBlank(rest) {
			copy(marker, "#")
			marker = line
		} else if !isBlank(line) {
			marker = nil
		}
	}
	copy(marker, "#")
	return text
}
