#!/usr/bin/env bash
# The LiteLLM proxy, the gateway's peer in the benchmark.
. "$(dirname "$0")/common.sh"
begin litellm
"$PYTHON" -m venv venv
venv/bin/pip install --quiet uv
venv/bin/uv pip install --quiet --python venv 'litellm[proxy]==1.108.22'
finish
