#!/bin/sh
# Runs after an install or an upgrade. It starts nothing new, since only the owner knows whether this host is to be a
# server or to join one.
set -e
[ -d /run/systemd/system ] || exit 0
systemctl daemon-reload
systemctl try-restart wherry.service
