"""Collects what re-scoring needs from an engine's reply: token ids, and the top logprobs."""

from pydantic import BaseModel, NonNegativeInt

from partywall.runtimes.events import Trace
from partywall.runtimes.job import output_format_of
from partywall.runtimes.upstream.forwarding import ChoiceRequest

Ids = list[NonNegativeInt] | None


class SglangIds(BaseModel):
    """On chat, SGLang sends them all at the end."""

    input_ids: Ids = None
    output_ids: list[list[NonNegativeInt]] | None = None


class TraceReader:
    def __init__(self, request: ChoiceRequest) -> None:
        self._request = request
        self._prompt: list[int] = []
        self._reply: list[int] = []
        self._logprobs: list[dict[str, float]] = []

    def add(self, prompt: Ids, reply: Ids, logprobs: list[dict[str, float]]) -> None:
        self._prompt = self._prompt or prompt or []
        self._reply += reply or []
        self._logprobs += logprobs

    def finish(self, cached_tokens: int) -> Trace | None:
        """None unless the engine gave an id and logprobs for every token."""
        if not (self._prompt and self._reply and len(self._reply) == len(self._logprobs)):
            return None
        request = self._request
        constrained = bool(output_format_of(request.prompt))
        return Trace(
            self._prompt, self._reply, self._logprobs, cached_tokens, request.sampling, constrained
        )
