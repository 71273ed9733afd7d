// Package config holds the manifests that are built into the binary.
package config

import _ "embed"

// Roles are the default roles and bindings, as a stream of YAML documents.
//
//go:embed roles.yaml
var Roles []byte

// JoinTokens is the definition of that kind. It is installed with the first token, so that a cluster of
// one host does not pay for serving it.
//
//go:embed crd/wherry.dev_jointokens.yaml
var JoinTokens []byte

// Machines and MachinePools are the definitions that wherry-cloud installs.
var (
	//go:embed crd/wherry.dev_machines.yaml
	Machines []byte
	//go:embed crd/wherry.dev_machinepools.yaml
	MachinePools []byte
)
