#!/usr/bin/env bash
# Partywall itself at an earlier commit, as a baseline for the benchmarks: partywall.sh COMMIT
. "$(dirname "$0")/common.sh"
begin "partywall-$1"
"$PYTHON" -m venv venv
venv/bin/pip install --quiet "git+file://$ROOT@$1"
finish
