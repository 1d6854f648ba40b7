"""The body of a request to /v1/embeddings, and its response."""

import base64
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from partywall.gateway.apis.claims import ResponseClaims
from partywall.gateway.apis.fields import Only
from partywall.gateway.apis.pooled.pooling_body import Inputs, VectorsBody
from partywall.gateway.apis.pooled.pooling_renderer import PoolingRenderer, input_usage, vector_of
from partywall.gateway.apis.renderer import receipt_of
from partywall.json_values import Json, at
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Generation

_ONLY_BINARY32 = "vectors are in little-endian float32; convert them yourself"


class EmbeddingsBody(VectorsBody):
    model: str
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Annotated[str, Only("float32", _ONLY_BINARY32)] = "float32"
    output_dtype: Annotated[str, Only("float", _ONLY_BINARY32)] = "float"

    synonyms = {"embedding_type": "encoding_format"}
    refused = dict.fromkeys(["messages", "prompt", "text", "texts"], "put the text in `input`")

    def model_name(self, path_params: Mapping[str, str]) -> str:
        return self.model

    def generation(self) -> Generation:
        return self.embedding_of(self.input, "input", is_packed=self.encoding_format == "base64")


class EmbeddingsRenderer(PoolingRenderer[EmbeddingsBody]):
    id_prefix = "embd-"

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        is_packed = self.body.encoding_format == "base64"
        data = [
            {
                "object": "embedding",
                "index": delta.index,
                "embedding": _in_base64(delta.pooled) if is_packed else vector_of(delta),
            }
            for delta in choices
        ]
        listing = {"object": "list", "data": data, "model": self.body.model}
        return listing | {"usage": input_usage(usage)} | receipt_of(usage)

    @staticmethod
    def claims_in(parts: list[Any]) -> ResponseClaims:
        return PoolingRenderer.claims_in(list(map(EmbeddingsRenderer.as_sent, parts)))

    @staticmethod
    def as_sent(saved: Any) -> Any:
        """The SDK asks for base64, and hands on numbers."""
        with suppress(TypeError, OverflowError, struct.error):
            return saved | {"data": list(map(_packed_again, at(saved, "data")))}
        return saved


def _in_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _packed_again(entry: Any) -> Any:
    numbers = at(entry, "embedding")
    data = struct.pack(layout := f"<{len(numbers)}f", *numbers)
    is_lossless = list(struct.unpack(layout, data)) == numbers
    return entry | {"embedding": _in_base64(data)} if is_lossless else entry
