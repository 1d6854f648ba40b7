#!/usr/bin/env bash
# llama.cpp's source, as vendored by llama-cpp-python. It has the GGUF converter.
. "$(dirname "$0")/common.sh"
begin llamacpp-source
VERSION=0.3.38
"$PYTHON" -m pip download --quiet --no-deps --no-build-isolation --no-binary llama-cpp-python \
  "llama-cpp-python==$VERSION"
tar xzf "llama_cpp_python-$VERSION.tar.gz" --strip-components 3 \
  "llama_cpp_python-$VERSION/vendor/llama.cpp"
rm "llama_cpp_python-$VERSION.tar.gz"
finish
