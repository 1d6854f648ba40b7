#!/usr/bin/env bash
# ik_llama.cpp's server, compiled for this CPU. It has no releases, so this is one commit.
. "$(dirname "$0")/common.sh"
begin ik-llamacpp
if [ ! -e source/CMakeLists.txt ]; then
  git init --quiet source
  git -C source fetch --quiet --depth 1 https://github.com/ikawrakow/ik_llama.cpp \
    8337e4cd3861406fc04e0854b1409cd1b027fbc9
  git -C source checkout --quiet FETCH_HEAD
fi
# Its guide asks for these on a CPU that has them. The attention that is left out is for 4-bit caches.
wide=()
grep -qw avx512_bf16 /proc/cpuinfo && wide=(-DGGML_AVX512{,_VBMI,_VNNI,_BF16}=ON)
cmake -S source -B . -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON "${wide[@]}" \
  -DGGML_IQK_FA_ALL_QUANTS=OFF -DLLAMA_{CURL,BUILD_TESTS}=OFF
cmake --build . --parallel "$(getconf _NPROCESSORS_ONLN)" --target llama-{server,perplexity}
finish
