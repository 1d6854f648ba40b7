#!/usr/bin/env bash
# guidellm, a load generator that must run against Partywall as it is.
. "$(dirname "$0")/common.sh"
begin guidellm
"$PYTHON" -m venv venv
venv/bin/pip install --quiet uv torch==2.13.0
venv/bin/uv pip install --quiet --python venv guidellm torch==2.13.0
finish
