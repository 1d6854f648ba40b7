#!/usr/bin/env bash
# Codex CLI, a coding agent that must run against Partywall as it is.
. "$(dirname "$0")/common.sh"
begin codex
npm install --silent --no-audit --no-fund --prefix . @openai/codex@0.177.3
finish
