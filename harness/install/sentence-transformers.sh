#!/usr/bin/env bash
# The oracle for embeddings and reranking. It goes on a test's path, and uses the project's PyTorch.
. "$(dirname "$0")/common.sh"
begin sentence-transformers
"$PYTHON" -m pip install --quiet --no-deps --upgrade --target . sentence-transformers==6.3.0 \
  scikit-learn scipy joblib cloudpickle narwhals threadpoolctl
finish
