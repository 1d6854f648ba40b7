#!/usr/bin/env bash
# llama-server compiled for this CPU: the only fair baseline for speed. About ten minutes.
. "$(dirname "$0")/common.sh"
"$ROOT/harness/install/llamacpp-source.sh"
begin llamacpp-native
cmake -S "$PEERS/llamacpp-source" -B . -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DLLAMA_{OPENSSL,USE_PREBUILT_UI,BUILD_TESTS,BUILD_EXAMPLES,BUILD_APP}=OFF
cmake --build . --parallel "$(getconf _NPROCESSORS_ONLN)" --target llama-server llama-perplexity
finish
