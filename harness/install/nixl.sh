#!/usr/bin/env bash
# NIXL, which carries KV between the workers of a vLLM split. It goes on their path, and needs no GPU.
. "$(dirname "$0")/common.sh"
begin nixl
"$PYTHON" -m pip install --quiet --no-deps --upgrade --target . nixl==1.5.2 nixl-cu12==1.5.2
finish
