"""Real weights, from the hub."""

import functools
from pathlib import Path

from partywall.engine.checkpoint import fetch_description, fetch_weights

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"  # of experts
GRANITE = "ibm-granite/granite-4.0-350m"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@functools.cache
def folder_of(model=SMALL) -> Path:
    folder = fetch_description(model, None)
    fetch_weights(model, folder)
    return folder
