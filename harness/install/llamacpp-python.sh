#!/usr/bin/env bash
# Python's bindings to llama.cpp, without a library of their own: they load llamacpp-native's.
. "$(dirname "$0")/common.sh"
begin llamacpp-python
CMAKE_ARGS=-DLLAMA_BUILD=OFF "$PYTHON" -m pip install --quiet --no-deps --upgrade --target . \
  --no-build-isolation --no-cache-dir --no-binary llama-cpp-python llama-cpp-python==0.3.38 diskcache
finish
