#!/usr/bin/env bash
# llama-server held to AVX2, for `make bench ARGS=--avx2` on a CPU that has more.
. "$(dirname "$0")/common.sh"
compile_llamacpp llamacpp-avx2 -DGGML_NATIVE=OFF -DGGML_{AVX,AVX2,BMI2,F16C,FMA}=ON
