// Package config holds the manifests that are built into the binary.
package config

import _ "embed"

// Roles are the default roles and bindings, as a stream of YAML documents.
//
//go:embed roles.yaml
var Roles []byte
