#!/usr/bin/env bash
# Claude Code, a coding agent that must run against Partywall as it is.
. "$(dirname "$0")/common.sh"
begin claude-code
npm install --silent --no-audit --no-fund --prefix . @anthropic-ai/claude-code@2.1.358
finish
