#!/usr/bin/env bash
# Mooncake's transfer engine, which carries KV between the workers of a split. It goes on their path.
. "$(dirname "$0")/common.sh"
begin mooncake
"$PYTHON" -m pip install --quiet --no-deps --upgrade --target . mooncake-transfer-engine-non-cuda==0.3.13.post1
# It is linked to the RDMA library, even to use TCP.
if ldd mooncake/engine.so | grep 'libibverbs.*not found' > /dev/null; then
  [ "$(id -u)" = 0 ] || { echo "Mooncake needs: sudo apt-get install libibverbs1" >&2 && exit 2; }
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends libibverbs1 > /dev/null
fi
finish
