"""PoolingBody is the base of a request to an encoder. It reads each client's way to truncate."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from partywall.engine.sampling_params import SamplingParams
from partywall.errors import RequestError
from partywall.gateway.apis.fields import WHOLE, Fields, Only, TokenCount, is_tokens
from partywall.gateway.apis.request_body import RequestBody
from partywall.runtimes.job import Generation, Prompt
from partywall.runtimes.pooling_limits import MOST_INPUTS
from partywall.runtimes.pooling_params import TO_THE_CONTEXT, PoolingParams, Truncation

# Each document is tokenised together with the query.
_MOST_QUERY_CHARACTERS = 2**23
_ONLY_TEXT = "models here read only text"
_WRITE_IT_IN = "write the instruction into the text, as the model's card shows"


def _as_cohere_has_it(value: Any) -> Any:
    if type(value) is bool:
        return "END" if value else "NONE"
    return value.upper() if isinstance(value, str) else value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _inputs_of(value: Any) -> list[Prompt]:
    inputs = [value] if isinstance(value, str) or is_tokens(value) else value
    if not isinstance(inputs, list):
        inputs = [None]
    if len(inputs) > MOST_INPUTS:
        raise ValueError(f"it may have {MOST_INPUTS:,} inputs")
    if not (all(isinstance(one, str) for one in inputs) or all(map(is_tokens, inputs))):
        raise ValueError("it should be a string, a list of token ids, or a list of either kind")
    if not all(inputs):
        raise ValueError("an input cannot be empty")
    return inputs


def _as_a_passage(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


Inputs = Annotated[Any, AfterValidator(_inputs_of), WithJsonSchema({"type": ["string", "array"]})]
Query = Annotated[str, Field(min_length=1)]
# vLLM's clients send 0 for no limit.
CountOrNone = Annotated[int, Field(ge=0), WHOLE]
_Cut = Literal["NONE", "START", "END"]


class Passage(Fields):
    text: str

    checks_spelling = False  # the rest is the caller's own metadata
    refused = {"image": _ONLY_TEXT}


Passages = Annotated[
    list[Annotated[Passage, BeforeValidator(_as_a_passage, json_schema_input_type=Passage | str)]],
    Field(min_length=1, max_length=MOST_INPUTS, fail_fast=True),
]


class PoolingBody(RequestBody):
    truncate: Annotated[
        _Cut, BeforeValidator(_as_cohere_has_it, json_schema_input_type=_Cut | bool)
    ] = "NONE"
    truncate_prompt_tokens: Annotated[int, Field(ge=TO_THE_CONTEXT), WHOLE] = 0
    truncation_side: Annotated[Literal["left", "right"], BeforeValidator(_lower_case)] = "right"
    add_special_tokens: Annotated[bool, Only(True, "the model needs them")] = True
    use_activation: Annotated[bool, Only(True, "results are as the model gives them")] = True

    synonyms = {
        "truncation": "truncate",
        "truncate_inputs": "truncate",
        "truncation_direction": "truncation_side",
    }
    refused = {
        "stream": "an encoder's results come all at once",
        **dict.fromkeys(["instruction", "instruct", "prompt_name"], _WRITE_IT_IN),
        **dict.fromkeys(["images", "image"], _ONLY_TEXT),
    }

    def encoding_of(self, prompts: Sequence[Prompt], params: PoolingParams) -> Generation:
        asked = params.truncation
        # Whoever limits a part is willing to lose some of it.
        to_fit = self.truncate != "NONE" or asked.query or asked.text
        truncation = replace(
            asked,
            in_all=self.truncate_prompt_tokens or (TO_THE_CONTEXT if to_fit else None),
            keeps_the_end=self.truncate == "START" or self.truncation_side == "left",
        )
        params = replace(params, truncation=truncation)
        return Generation(prompts, 1, SamplingParams(max_tokens=0), pooling=params)


class VectorsBody(PoolingBody):
    dimensions: TokenCount | None = None
    pooling: Literal["cls", "mean"] | None = None

    synonyms = {"output_dimension": "dimensions"}
    refused = {"late_chunking": "each input is embedded by itself"}

    def embedding_of(
        self, inputs: list[Prompt], param: str, *, is_packed: bool = False
    ) -> Generation:
        params = PoolingParams(
            "embed", param, dimensions=self.dimensions, mode=self.pooling, is_packed=is_packed
        )
        return self.encoding_of(inputs, params)


class RankingBody(PoolingBody):
    query: Query
    max_tokens_per_doc: CountOrNone = 0
    max_tokens_per_query: CountOrNone = 0

    refused = {
        "rank_fields": "join those fields in each document's `text`",
        "raw_scores": "a score is from 0 to 1; its logit is the raw one",
    }

    def ranking_of(self, passages: list[Passage], param: str) -> Generation:
        if len(self.query) * len(passages) > _MOST_QUERY_CHARACTERS:
            message = f"`query` is too long to be read with so many `{param}`. Send fewer."
            raise RequestError(message, param="query", code="invalid_value")
        limits = Truncation(
            None, self.max_tokens_per_query or None, self.max_tokens_per_doc or None
        )
        params = PoolingParams("rank", param, self.query, truncation=limits)
        return self.encoding_of([passage.text for passage in passages], params)
