"""Collects what re-scoring needs from an engine's reply: token ids, and the top logprobs."""

from pydantic import BaseModel, NonNegativeInt, ValidationError

from partywall.runtimes.events import Trace
from partywall.runtimes.upstream.forwarding import ChoiceRequest

_Ids = list[NonNegativeInt] | None


class _ChoiceIds(BaseModel):
    prompt_token_ids: _Ids = None
    token_ids: _Ids = None


class _SglangIds(BaseModel):
    """On chat, SGLang sends them all at the end."""

    input_ids: _Ids = None
    output_ids: list[list[NonNegativeInt]] | None = None


class _ReplyIds(BaseModel):
    prompt_token_ids: _Ids = None
    choices: list[_ChoiceIds] | None = None
    sglext: _SglangIds | None = None


class TraceReader:
    def __init__(self, request: ChoiceRequest) -> None:
        self._request = request
        self._prompt: list[int] = []
        self._reply: list[int] = []
        self._logprobs: list[tuple[str, dict[str, float]]] = []
        self._malformed = False

    def feed(self, document: bytes | str, logprobs: list[tuple[str, dict[str, float]]]) -> None:
        """Takes a whole body or one event, with the logprobs that are in it."""
        try:
            ids = _ReplyIds.model_validate_json(document)
        except ValidationError:
            self._malformed = True
            return
        choice = (ids.choices or [_ChoiceIds()])[0]
        late = ids.sglext or _SglangIds()
        prompt = ids.prompt_token_ids or choice.prompt_token_ids or late.input_ids
        self._prompt = self._prompt or prompt or []
        self._reply += choice.token_ids or (late.output_ids or [[]])[0]
        self._logprobs += logprobs

    def finish(self, cached_tokens: int) -> Trace | None:
        """None unless the engine gave the ids, and some logprobs."""
        if self._malformed or not (self._prompt and 0 < len(self._logprobs) <= len(self._reply)):
            return None
        return Trace(
            prompt=self._prompt,
            reply=self._reply,
            logprobs=[top for _, top in self._logprobs],
            spellings=[spelling for spelling, _ in self._logprobs],
            cached_tokens=cached_tokens,
            sampling=self._request.sampling,
            constrained=bool(self._request.output_format or self._request.sampling.forbids_tokens),
        )
