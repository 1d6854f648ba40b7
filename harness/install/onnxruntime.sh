#!/usr/bin/env bash
# ONNX Runtime, and what PyTorch needs to export to it. It goes on the benchmark's path.
. "$(dirname "$0")/common.sh"
begin onnxruntime
"$PYTHON" -m pip install --quiet --no-deps --upgrade --target . onnxruntime==1.32.0 onnx protobuf \
  flatbuffers
finish
