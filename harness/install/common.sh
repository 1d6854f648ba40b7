# Sourced by the scripts beside it. Each installs one engine under .peers/, once.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
PYTHON=$ROOT/.venv/bin/python
PEERS=${PARTYWALL_PEERS:-$ROOT/.peers}

# Moves into the engine's folder, or ends the script if an earlier run finished.
begin() {
  mkdir -p "$PEERS/$1"
  cd "$PEERS/$1"
  exec 9< .
  flock 9 # tests run side by side
  [ ! -e installed ] || exit 0
}

finish() { touch installed; }

compile_llamacpp() {
  "$ROOT/harness/install/llamacpp-source.sh"
  begin "$1"
  shift
  cmake -S "$PEERS/llamacpp-source" -B . -DCMAKE_BUILD_TYPE=Release "$@" \
    -DLLAMA_{OPENSSL,USE_PREBUILT_UI,BUILD_TESTS,BUILD_EXAMPLES,BUILD_APP}=OFF
  cmake --build . --parallel "$(getconf _NPROCESSORS_ONLN)" \
    --target llama-{server,perplexity,quantize,gguf-split}
  finish
}

venv_with_torch() {
  "$PYTHON" -m venv venv
  venv/bin/pip install --quiet --no-compile uv torch==2.13.0
  SITE=$(venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
}

# It registers CUDA operators that the CPU's PyTorch lacks, and no text model needs them.
mend_torchvision() { : > "$SITE/torchvision/_meta_registrations.py"; }

# Installs a wheel in ./venv with the CPU's PyTorch, leaving out requirements that match a pattern.
install_for_cpu() {
  local requirement=$1 unwanted=$2
  shift 2
  venv_with_torch
  venv/bin/pip download --quiet --no-deps --dest wheels "$requirement"
  venv/bin/python - "$unwanted" wheels/*.whl > requirements.txt <<'PY'
import email, re, sys, zipfile
wheel = zipfile.ZipFile(sys.argv[2])
(name,) = [name for name in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
for line in email.message_from_bytes(wheel.read(name)).get_all("Requires-Dist"):
    if "extra ==" not in line and not re.match(sys.argv[1], line, re.IGNORECASE):
        print(line)
PY
  venv/bin/uv pip install --quiet --python venv -r requirements.txt "$@"
  venv/bin/uv pip install --quiet --python venv --no-deps wheels/*.whl torchvision==0.28.0
  mend_torchvision
  rm -r wheels
}
