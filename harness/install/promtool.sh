#!/usr/bin/env bash
# Prometheus's promtool: the system's, or else Debian's. That is only unpacked, so no service starts.
. "$(dirname "$0")/common.sh"
begin promtool
download() { apt-get download -qq promtool 2> /dev/null || apt-get download -qq prometheus; }
if ! own=$(command -v promtool); then
  download || { apt-get update -qq && download; }
  dpkg --fsys-tarfile ./*.deb | tar --extract --strip-components 3 ./usr/bin/promtool
  rm ./*.deb
else
  ln -sf "$own" promtool
fi
finish
