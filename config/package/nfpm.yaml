# The .deb and the .rpm. hack/release sets the variables.
name: wherry
arch: ${ARCH}
version: ${VERSION}
section: admin
maintainer: The Wherry project
license: Apache-2.0
description: |-
  Kubernetes for the Docker hosts you already have
  One static binary that runs a Kubernetes API server, its controllers and a node.
# Docker comes under several names, and a server may do without it.
overrides:
  deb:
    recommends: [docker.io | docker-ce | moby-engine, iptables]
contents:
  - {src: "${BINARY}", dst: /usr/bin/wherry, expand: true, file_info: {mode: 0755}}
  - {src: config/package/wherry.service, dst: /usr/lib/systemd/system/wherry.service, file_info: {mode: 0644}}
  - {src: config/package/default, dst: /etc/default/wherry, type: config|noreplace, file_info: {mode: 0644}}
  # It may hold a join token.
  - {src: config/package/config.yaml, dst: /etc/wherry/config.yaml, type: config|noreplace, file_info: {mode: 0600}}
  - {src: LICENSE, dst: /usr/share/doc/wherry/copyright, file_info: {mode: 0644}}
scripts:
  postinstall: config/package/installed.sh
  preremove: config/package/removing.sh
