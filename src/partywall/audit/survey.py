"""Checks both keys, and learns what the endpoint takes and tells."""

import re
from functools import partial

from partywall.audit.calls import CHAT, MODELS, TEXT, Account, Call, Reply
from partywall.audit.reply_limits import find_dialect, find_room_for_reasoning
from partywall.audit.session import Endpoint, RoundError, Session, looks_unique
from partywall.errors import SetupError
from partywall.json_values import at, count, items

_CONTEXT_FIELDS = [
    "max_model_len",
    "context_length",
    "context_window",
    "max_context_length",
    "max_input_tokens",
]
_SAMPLE_WORDS = 120


async def survey(session: Session) -> None:
    """Raises SetupError if either account cannot get a chat completion."""
    endpoint = session.endpoint
    short = await _sign_in(session, "A")
    if short.status in (400, 422):
        found = await find_dialect(session, partial(_greet, session, "A"))
        short = found if found.ok else short
    _require(short, "A", endpoint)
    _require(other := await _sign_in(session, "B"), "B", endpoint)
    greetings = [short, await _greet(session, "A"), other]
    ids = [reply.ids[0] for reply in greetings if reply.ids]
    endpoint.ids_are_unique = len(ids) == 3 and _look_random(ids)
    endpoint.context = endpoint.context or await _advertised_context(session)
    if endpoint.is_hosted and not all(reply.has_answer for reply in greetings):
        await find_room_for_reasoning(session)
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


async def _sign_in(session: Session, account: Account) -> Reply:
    """Tries each header that may carry the key."""
    key_headers = session.endpoint.key_headers
    first = await _greet(session, account)
    reply = first
    while reply.status in (401, 403) and len(key_headers.get(account, ())) > 1:
        key_headers[account] = key_headers[account][1:]
        reply = await _greet(session, account)
    return first if reply.status in (401, 403) else reply


def _require(reply: Reply, account: Account, endpoint: Endpoint) -> None:
    if reply.ok:
        return
    if not reply.status:
        raise SetupError(f"cannot reach the endpoint: {reply.trouble}")
    trouble = reply.trouble
    # An error's message may quote a stranger. Its code cannot say much.
    error = at(reply.document, "error") or next(iter(items(at(reply.document, "errors"))), None)
    code = at(error, "code") or at(error, "type")
    if code and re.fullmatch("[a-z_]{1,32}|[0-9]{4,5}|DeploymentNotFound", str(code)):
        trouble += f", {code}"
    if reply.status == 407:
        raise SetupError("the proxy wants credentials (HTTP 407); give it as USER:PASSWORD@HOST")
    if reply.status in (401, 403):
        cure = "; if the URL names an account, give B's as --base-url-b" * (account == "B")
        refusal = f"the endpoint refuses the key in PARTYWALL_KEY_{account} ({trouble})"
        raise SetupError(refusal + cure)
    if 300 <= reply.status < 400:
        raise SetupError(f"the endpoint redirects ({trouble}); give the final URL as --base-url")
    advice = endpoint.url_advice.get(account)
    hint = f"; check --model and --api, and that {advice}" if advice else ""
    raise SetupError(
        f"account {account} cannot get a chat completion ({trouble})"
        + (hint if reply.refused or reply.status == 200 else "")
    )


def _look_random(ids: list[str]) -> bool:
    differing = sum(len(set(column)) > 1 for column in zip(*ids, strict=False))
    return all(map(looks_unique, ids)) and differing >= 16


async def _advertised_context(session: Session) -> int | None:
    listing = await session.send(Call("A", MODELS))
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
