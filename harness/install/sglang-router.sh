#!/usr/bin/env bash
# The version of SGLang's router that drops cache_salt on chat.
. "$(dirname "$0")/common.sh"
begin sglang-router
"$PYTHON" -m venv venv
venv/bin/pip install --quiet sglang-router==0.3.2
finish
