"""The test, at admission, of whether an engine can be sent the role `developer` as it is.

SGLang hands the role to the template, and GLM's and Qwen3's drop such a message without a word.
Where the template does not name the role, vLLM moves every such message to the front, which spoils
the prefix cache of an agent that adds them as it goes. Either is sent `system` instead.
"""

from partywall.audit.session import RoundError
from partywall.engine.sampling_params import SamplingParams
from partywall.json_values import Json
from partywall.runtimes.job import Chat
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineError
from partywall.runtimes.upstream.forwarding import ChoiceRequest
from partywall.runtimes.upstream.probe_transport import ProbeTransport

_RULE = "Answer in one short sentence, in plain words, and never give a list, a table or a link."
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Hi"}
_MOST_FOR_THE_NAME = 8  # the tokens by which one role's marker may differ from another's
_EMPTY_MESSAGES = 12


async def takes_developer_role(transport: ProbeTransport) -> bool:
    """Whether it reads them wherever it reads system messages. Raises as a probe does."""
    ours, usual = [await _size_of(transport, _opening(role)) for role in ("developer", "system")]
    # With too many, the template has missed its system message, and added one of its own.
    if ours is None or (usual is not None and abs(ours - usual) > _MOST_FOR_THE_NAME):
        return False
    ours, usual = [await _size_of(transport, _midway(role)) for role in ("developer", "system")]
    return ours is not None and (usual is None or ours >= usual - _MOST_FOR_THE_NAME)


def _opening(role: str) -> list[Json]:
    return [{"role": role, "content": _RULE}, _QUESTION]


def _midway(role: str) -> list[Json]:
    """Empty messages take tokens only if each is left in its place."""
    rules = [{"role": role, "content": text} for text in (_RULE, *[""] * _EMPTY_MESSAGES)]
    return [*_opening(role), _ANSWER, *rules, _QUESTION]


async def _size_of(transport: ProbeTransport, messages: list[Json]) -> int | None:
    """None if the engine refuses them."""
    chat = Chat(messages, keeps_developer=True)
    request = ChoiceRequest(chat, SamplingParams(temperature=0), 1, stream=False)
    try:
        return (await transport.complete("A", request)).usage.prompt_tokens
    except ConnectionLostError:
        raise
    except EngineError as error:
        if error.is_refusal or error.status == 500:  # llama.cpp's status for a template's error
            return None
        raise RoundError(str(error)) from None
