"""Tells from a checkpoint's description, without its weights, what encoder it is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from partywall.engine.checkpoint import UnsupportedModelError, read_json, validated
from partywall.engine.pooling.bert_family import BertFamily, EncoderType
from partywall.engine.pooling.encoder_layers import EncoderNetwork
from partywall.engine.pooling.sentence_modules import (
    Activation,
    PoolingMode,
    read_activation,
    read_sentence_modules,
)


@dataclass(frozen=True)
class EncoderSpec:
    """A network, and what sentence-transformers does before and after it."""

    network: EncoderNetwork
    context: int  # the most tokens in one input, special ones included
    pooling: PoolingMode
    normalizes: bool
    lower_case: bool
    prompt: str  # put before every text, or before the first of a pair
    activation: Activation  # what CrossEncoder.predict would apply to a logit

    @property
    def task(self) -> Literal["embed", "rank"]:
        return "rank" if self.network.classifier else "embed"

    @property
    def dimensions(self) -> int:
        return 1 if self.network.classifier else self.network.hidden_size

    @property
    def vocabulary(self) -> int:
        return self.network.words.outputs


def read_encoder_spec(folder: Path) -> EncoderSpec | None:
    """None if the model is not an encoder."""
    path = folder / "config.json"
    config = read_json(path)
    if config.get("model_type") not in get_args(EncoderType):
        return None
    family = validated(BertFamily, config, path)
    modules = read_sentence_modules(folder)
    ranks = family.has_classifier and modules.pooling is None
    if ranks and family.labels != 1:
        raise UnsupportedModelError(
            f"{path}: it has {family.labels} labels, but a reranker must have one"
        )
    network = family.declare(with_classifier=ranks)
    stated_limit = modules.max_seq_length or _tokenizer_limit(folder) or network.longest_input
    return EncoderSpec(
        network=network,
        context=min(stated_limit, network.longest_input),
        pooling="cls" if ranks else modules.pooling or "mean",
        normalizes=modules.normalizes,
        lower_case=modules.lower_case,
        prompt=modules.prompt,
        activation=read_activation(folder, config) if ranks else "identity",
    )


def _tokenizer_limit(folder: Path) -> int | None:
    limit = read_json(folder / "tokenizer_config.json", optional=True).get("model_max_length")
    # "No limit" is written as a huge number, sometimes a float.
    return limit if isinstance(limit, int) and limit > 0 else None
