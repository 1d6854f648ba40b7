#!/usr/bin/env bash
# The programs that the tests drive, from Debian or Ubuntu. Does nothing if they are all here.
set -euo pipefail

missing=()
need() { command -v "$1" > /dev/null || missing+=("$2"); }
need curl curl
need chromium chromium
compgen -G "/usr/lib/postgresql/*/bin/initdb" > /dev/null || need initdb postgresql
[ -x /usr/sbin/pgbouncer ] || need pgbouncer pgbouncer
if [ "$(uname -m)" = x86_64 ]; then
  need qemu-aarch64 qemu-user
  need aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
fi
[ ${#missing[@]} -gt 0 ] || exit 0

if [ "$(id -u)" != 0 ] || ! command -v apt-get > /dev/null; then
  echo "The tests need these packages, or your system's equivalents:" >&2
  echo "  sudo apt-get install ${missing[*]}" >&2
  exit 2
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" > /dev/null
