#!/usr/bin/env bash
# OpenVINO GenAI, and the exporter that converts and compresses a model for it.
. "$(dirname "$0")/common.sh"
begin openvino
"$PYTHON" -m venv venv
venv/bin/pip install --quiet --no-compile uv torch==2.13.0
venv/bin/uv pip install --quiet --python venv openvino-genai==2026.4.1.0 optimum-intel==2.4.0 \
  torch==2.13.0 torchvision==0.28.0
# It registers CUDA operators that the CPU's PyTorch lacks, and no text model needs them.
: > venv/lib/python3*/site-packages/torchvision/_meta_registrations.py
finish
