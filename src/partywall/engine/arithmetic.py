"""The version of each operation's arithmetic, and from those, the version that a receipt names.

A receipt depends only on what its own model and weights mode use, so adding an operation or a mode
orphans no receipt. What is released must keep its bits: put a better one beside it, under a new
name and a number higher than any here. docs/arithmetic.md defines each.
"""

from collections.abc import Iterable

from partywall.engine.spec import ModelSpec
from partywall.weights_modes import WeightsMode

OPERATION_VERSIONS = {
    "rms_norm": 1,
    "rope": 1,
    "attention": 1,
    "silu_and_mul": 1,
    "sampling": 1,
    "layer_norm": 2,
    "gelu": 2,
    "bidirectional_attention": 2,
    "pooling": 2,
    "normalize": 2,
    "tanh": 2,
    "sigmoid": 2,
    "multipliers": 3,
    "sliding_window": 3,
    "output_gate": 3,
    "latent_attention": 3,
    "delta_rule": 3,
    "experts": 3,
    "gelu_tanh_and_mul": 3,
    "layer_inputs": 3,
    "soft_cap": 3,
    # Of a checkpoint's files, where that gives another model than the first did.
    "second_reading": 3,
    "gguf": 4,
}
# Of the embedding and every product with weights.
WEIGHTS_MODE_VERSIONS = {"bf16": 1, "q8": 1, "w8a8": 4, "q4": 4, "w8a8-reduced": 5}


def arithmetic_version(spec: ModelSpec, weights: WeightsMode) -> int:
    """The newest among those that shape this model's replies."""
    return newest_version(spec.operations, weights)


def newest_version(operations: Iterable[str], weights: WeightsMode) -> int:
    return max(WEIGHTS_MODE_VERSIONS[weights], *(OPERATION_VERSIONS[name] for name in operations))
