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
        self._logprobs: list[tuple[str, dict[str, float]]] = []

    def add(self, prompt: Ids, reply: Ids, logprobs: list[tuple[str, dict[str, float]]]) -> None:
        self._prompt = self._prompt or prompt or []
        self._reply += reply or []
        self._logprobs += logprobs

    def finish(self, cached_tokens: int) -> Trace | None:
        """None unless the engine gave the ids, and some logprobs."""
        if not (self._prompt and 0 < len(self._logprobs) <= len(self._reply)):
            return None
        return Trace(
            prompt=self._prompt,
            reply=self._reply,
            logprobs=[top for _, top in self._logprobs],
            spellings=[spelling for spelling, _ in self._logprobs],
            cached_tokens=cached_tokens,
            sampling=self._request.sampling,
            constrained=bool(output_format_of(self._request.prompt)),
        )
