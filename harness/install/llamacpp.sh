#!/usr/bin/env bash
# llama-server for tests: conda-forge's build if micromamba is here, unless one is compiled already.
. "$(dirname "$0")/common.sh"
begin llamacpp
if [ ! -e ../llamacpp-native/installed ] && command -v micromamba > /dev/null \
  && micromamba create --yes --quiet --prefix "$PWD/conda" --channel conda-forge 'llama.cpp=*=cpu*'; then
  ln -sfn conda/bin bin
else
  "$ROOT/harness/install/llamacpp-native.sh"
  ln -sfn ../llamacpp-native/bin bin
fi
finish
