#!/bin/sh
# Starts Wherry on a machine, and at first installs it. Each setting is a file in this folder, so none is ever read as a command.
set -eu
cd /etc/wherry/machine

if [ -s disk ] && ! mountpoint -q /var/lib/wherry; then
  device=
  while read -r path; do [ ! -b "$path" ] || device=$path; done <disk
  [ -n "$device" ] || { echo "The data disk is not attached yet." >&2; exit 1; }
  # Only a disk on which blkid finds nothing at all is formatted.
  blkid -p "$device" >/dev/null || { [ $? = 2 ] && mkfs.ext4 -q "$device"; }
  mkdir -p /var/lib/wherry
  mount "$device" /var/lib/wherry
fi

if ! command -v dockerd >/dev/null; then
  command -v apt-get >/dev/null || { echo "This image has no Docker, and no apt-get to install it with." >&2; exit 1; }
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq docker.io
fi
systemctl start docker

if [ ! -x /opt/bin/wherry ]; then
  mkdir -p /opt/bin
  curl --fail --silent --show-error --location --globoff --speed-limit 1000 --output /opt/bin/wherry.new --url "$(cat url)"
  printf '%s  /opt/bin/wherry.new\n' "$(cat sha256)" | sha256sum -c -
  chmod 755 /opt/bin/wherry.new
  sync
  mv /opt/bin/wherry.new /opt/bin/wherry
fi

[ -s server ] || exec /opt/bin/wherry up --config config.json
exec /opt/bin/wherry join --config config.json -- "$(cat server)"
