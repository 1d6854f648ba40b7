"""Checks both keys, and learns what the endpoint takes and tells."""

import re

from partywall.audit.calls import CHAT, TEXT, Account, Call, Reply
from partywall.audit.session import RoundError, Session, looks_unique
from partywall.errors import SetupError
from partywall.json_values import at, count, items

# Reasoning models want the newer name for the limit, a larger limit, and no temperature.
_DIALECTS = [
    ("max_tokens", 1, True),
    ("max_completion_tokens", 1, True),
    ("max_tokens", 16, True),
    ("max_completion_tokens", 16, False),
]
_CONTEXT_FIELDS = ["max_model_len", "context_length", "context_window", "max_context_length"]
_SAMPLE_WORDS = 120


async def survey(session: Session) -> None:
    """Raises SetupError if either account cannot get a chat completion."""
    short = await _find_dialect(session)
    _require(other := await _greet(session, "B"), "B")
    endpoint = session.endpoint
    ids = [reply.ids[0] for reply in (short, await _greet(session, "A"), other) if reply.ids]
    endpoint.ids_are_unique = len(ids) == 3 and _look_random(ids)
    endpoint.context = endpoint.context or await _advertised_context(session)
    try:
        await measure_words(session, short)
    except RoundError as error:
        raise SetupError(f"the endpoint's prompts could not be measured ({error})") from None

    for top in (20, 5):
        if (await _greet(session, "A", logprobs=True, top=top)).candidates:
            endpoint.top_logprobs = top
            break
    with_usage = await _greet(session, "A", stream=True, stream_options={"include_usage": True})
    endpoint.streams_usage = with_usage.ok
    endpoint.streams = with_usage.ok or (await _greet(session, "A", stream=True)).ok
    endpoint.completes_text = (await session.send(Call("A", TEXT, session.text_body("The", 1)))).ok


async def _greet(session: Session, account: Account, top: int = 0, **fields: object) -> Reply:
    body = session.body(f"Hello {session.canaries.common(1)}", 1) | fields
    return await session.attempt(Call(account, CHAT, body | ({"top_logprobs": top} if top else {})))


async def _find_dialect(session: Session) -> Reply:
    endpoint = session.endpoint
    for dialect in _DIALECTS:
        endpoint.limit_field, endpoint.least_reply, endpoint.takes_temperature = dialect
        reply = await _greet(session, "A")
        if reply.status not in (400, 422):
            break
    _require(reply, "A")
    return reply


def _require(reply: Reply, account: Account) -> None:
    if reply.ok:
        return
    if not reply.status:
        raise SetupError(f"cannot reach the endpoint: {reply.trouble}")
    trouble = reply.trouble
    # An error's message may quote a stranger. Its code cannot say much.
    code = at(reply.document, "error", "code")
    if isinstance(code, str) and re.fullmatch("[a-z_]{1,32}", code):
        trouble += f", {code}"
    if reply.status in (401, 403):
        raise SetupError(f"the endpoint refuses the key in PARTYWALL_KEY_{account} ({trouble})")
    if 300 <= reply.status < 400:
        raise SetupError(f"the endpoint redirects ({trouble}); give the final URL as --base-url")
    hint = "; check --model, and that --base-url ends where /chat/completions begins, often in /v1"
    raise SetupError(
        f"account {account} cannot get a chat completion ({trouble})"
        + (hint if reply.refused or reply.status == 200 else "")
    )


def _look_random(ids: list[str]) -> bool:
    differing = sum(len(set(column)) > 1 for column in zip(*ids, strict=False))
    return all(map(looks_unique, ids)) and differing >= 16


async def _advertised_context(session: Session) -> int | None:
    listing = await session.send(Call("A", "models"))
    for model in items(at(listing.document, "data")):
        if at(model, "id") == session.endpoint.model:
            stated = [at(model, name) for name in _CONTEXT_FIELDS] + [at(model, "meta", "n_ctx")]
            return next((tokens for tokens in map(count, stated) if tokens and tokens >= 64), None)
    return None


async def measure_words(session: Session, short: Reply) -> None:
    """Given the reply to a prompt of two words. Raises RoundError: a guess would not do."""
    endpoint = session.endpoint
    body = session.body(f"Hello {session.canaries.private('A', _SAMPLE_WORDS + 1)}", 1)
    longer = await session.attempt(Call("A", CHAT, body))
    if not (longer.ok or longer.refused):
        raise RoundError(longer.trouble)
    grown = (longer.prompt_tokens or 0) - (short.prompt_tokens or 0)
    endpoint.counts_tokens = bool(short.prompt_tokens) and grown >= _SAMPLE_WORDS / 2
    if endpoint.counts_tokens:
        endpoint.tokens_per_word = grown / _SAMPLE_WORDS
        endpoint.template_tokens = max(0, (short.prompt_tokens or 0) - 2)
    else:
        endpoint.tokens_per_word = 1.05
        endpoint.template_tokens = max(48, short.prompt_tokens or 0)
