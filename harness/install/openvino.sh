#!/usr/bin/env bash
# OpenVINO GenAI, and the exporter that converts and compresses a model for it.
. "$(dirname "$0")/common.sh"
begin openvino
venv_with_torch
venv/bin/uv pip install --quiet --python venv openvino-genai==2026.4.1.0 optimum-intel==2.4.0 \
  torch==2.13.0 torchvision==0.28.0
mend_torchvision
finish
