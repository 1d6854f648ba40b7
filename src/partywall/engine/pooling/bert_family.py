"""Reads the config.json of BERT, RoBERTa or XLM-RoBERTa, and declares the network."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from partywall.engine.parameters import Linear
from partywall.engine.pooling.encoder_layers import (
    Classifier,
    EncoderBlock,
    EncoderNetwork,
    LayerNorm,
)

EncoderType = Literal["bert", "roberta", "xlm-roberta"]

_CLASSIFIER = "ForSequenceClassification"
# As in sentence-transformers, a head from pre-training is left unused.
_BASE_MODELS = ("Model", "ForMaskedLM", "ForPreTraining")


class BertFamily(BaseModel):
    """Its fields are config.json's, under transformers' names and with its defaults."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    model_type: EncoderType
    architectures: list[str] | None = None
    num_hidden_layers: int = Field(gt=0, le=2**10)
    hidden_size: int = Field(gt=0, le=2**13)
    intermediate_size: int = Field(gt=0, le=2**16)
    num_attention_heads: int = Field(gt=0, le=2**10)
    vocab_size: int = Field(gt=0, le=2**22)
    max_position_embeddings: int = Field(512, gt=1, le=2**16)
    type_vocab_size: int = Field(2, gt=0, le=2**10)
    layer_norm_eps: PositiveFloat = 1e-12
    pad_token_id: int | None = Field(1, ge=0)  # only RoBERTa's matters
    id2label: dict[str, Any] | None = None
    num_labels: int = 2
    # Other values would need operations that the engine lacks.
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    quantization_config: None = None
    auto_map: None = None  # it names code in the checkpoint, which may compute anything

    @property
    def has_classifier(self) -> bool:
        return any(name.endswith(_CLASSIFIER) for name in self.architectures or [])

    @property
    def labels(self) -> int:
        return len(self.id2label) if self.id2label else self.num_labels

    def declare(self, *, with_classifier: bool) -> EncoderNetwork:
        def table(name: str, rows: int) -> Linear:
            return Linear(f"embeddings.{name}_embeddings", self.hidden_size, rows)

        return EncoderNetwork(
            words=table("word", self.vocab_size),
            positions=table("position", self.max_position_embeddings),
            types=table("token_type", self.type_vocab_size),
            norm=self._norm("embeddings"),
            blocks=tuple(map(self._block, range(self.num_hidden_layers))),
            classifier=self._classifier() if with_classifier else None,
            padding_token=None if self.model_type == "bert" else self.pad_token_id,
        )

    def _block(self, index: int) -> EncoderBlock:
        block = f"{EncoderNetwork.layer_prefix}{index}"
        hidden = self.hidden_size
        inner = self.intermediate_size
        return EncoderBlock(
            q_proj=self._square(f"{block}.attention.self.query"),
            k_proj=self._square(f"{block}.attention.self.key"),
            v_proj=self._square(f"{block}.attention.self.value"),
            o_proj=self._square(f"{block}.attention.output.dense"),
            attention_norm=self._norm(f"{block}.attention.output"),
            up_proj=Linear(f"{block}.intermediate.dense", hidden, inner, bias=True),
            down_proj=Linear(f"{block}.output.dense", inner, hidden, bias=True),
            mlp_norm=self._norm(f"{block}.output"),
            head_size=hidden // self.num_attention_heads,
        )

    def _classifier(self) -> Classifier:
        is_bert = self.model_type == "bert"
        dense = "pooler.dense" if is_bert else "classifier.dense"
        out_proj = "classifier" if is_bert else "classifier.out_proj"
        return Classifier(self._square(dense), Linear(out_proj, self.hidden_size, 1, bias=True))

    def _square(self, name: str) -> Linear:
        return Linear(name, self.hidden_size, self.hidden_size, bias=True)

    def _norm(self, parent: str) -> LayerNorm:
        return LayerNorm(f"{parent}.LayerNorm", self.hidden_size, self.layer_norm_eps)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.architectures or []:
            if not name.endswith((_CLASSIFIER, *_BASE_MODELS)):
                raise ValueError(f"the architecture {name} neither embeds nor ranks")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.model_type != "bert" and (
            self.pad_token_id is None or self.pad_token_id + 2 >= self.max_position_embeddings
        ):
            raise ValueError("pad_token_id must be given, and leave positions after it")
        return self
