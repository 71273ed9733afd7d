#!/bin/sh
# Runs before a removal or an upgrade, which dpkg tells apart by a word and rpm by the count of versions left.
# Pods and data stay.
set -e
case $1 in remove | 0) ;; *) exit 0 ;; esac
[ -d /run/systemd/system ] || exit 0
systemctl disable --now wherry.service
