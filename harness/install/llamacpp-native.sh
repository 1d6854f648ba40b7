#!/usr/bin/env bash
# llama-server compiled for this CPU: the only fair baseline for speed. About ten minutes.
. "$(dirname "$0")/common.sh"
compile_llamacpp llamacpp-native -DGGML_NATIVE=ON
