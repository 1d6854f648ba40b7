"""Providers that differ from Partywall, played by a proxy in front of it."""

import asyncio

import pytest
from aiohttp import web

from harness.partywall import audit
from tests.support.marks import briefly
from tests.support.proxy import proxy

BARE = {"model", "messages", "max_completion_tokens"}


def test_chat_completions_alone_are_enough(server, long):
    probes = ["influence", *["response-cache"] * long, "errors"]

    def bare(request, body):
        if request.path != "/v1/chat/completions":
            return web.Response(status=405)
        return web.json_response({"error": "no"}, status=400) if set(body) - BARE else None

    with proxy(server, intercept=bare, rewrite=lambda reply: reply.pop("usage", None)) as plain:
        report = audit(plain, "--probes", ",".join(probes), "--context", 256)
    verdicts = [probe["verdict"] for probe in report["probes"].values()]
    assert verdicts == ["skipped"] + ["no_leak_found"] * (len(probes) - 1)


def test_each_account_can_have_its_own_url(server):
    with proxy(server) as of_a, proxy(server) as of_b:
        audit(of_a, "--probes", "errors", "--base-url-b", of_b.base_url)
    for seen, key in zip((of_a.seen, of_b.seen), server.keys, strict=True):
        assert {call.headers["authorization"] for call in seen} == {f"Bearer {key}"}


@pytest.mark.long
def test_a_server_that_never_samples_is_no_response_cache(server):
    with proxy(server, intercept=lambda _, body: body and body.update(seed=1)) as seeded:
        probe = audit(seeded, "--probes", "response-cache")["probes"]["response-cache"]
    assert (probe["verdict"], len(probe["tests"])) == ("no_leak_found", 1)


def test_a_cache_that_shares_only_system_prompts(tiny):
    known = set()
    usage = {}

    def remember(request, body):
        first = (body or {}).get("messages", [{}])[0]
        usage["hit"] = first.get("role") == "system" and first["content"] in known
        known.add(first.get("content"))

    def report_hit(reply):
        if usage["hit"]:
            reply["usage"]["prompt_tokens_details"]["cached_tokens"] = 1000

    with proxy(tiny, intercept=remember, rewrite=report_hit) as sharing:
        probe = audit(sharing, "--probes", "shared-cache")["probes"]["shared-cache"]
    assert (probe["verdict"], probe["tests"][-1]["name"]) == ("leak", "A long system prompt")


def test_logprobs_that_follow_a_hash_of_the_last_prompt(tiny):
    prompts = []

    def nudge(reply):
        for choice in reply.get("choices", []):
            for entry in (choice.get("logprobs") or {}).get("content", []):
                entry["logprob"] -= hash(prompts[-2]) % 1000 / 1e6

    with proxy(tiny, intercept=lambda _, body: prompts.append(str(body)), rewrite=nudge) as faulty:
        assert audit(faulty, "--probes", "influence")["verdict"] == "leak"


def drop_the_start(messages):
    messages[0]["content"] = messages[0]["content"][-600:]


def drop_everything(messages):
    messages[:] = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("cut", "hides_counts", "sign"),
    briefly(
        (drop_the_start, True, "changed no logprob"),
        (drop_the_start, False, "counted only"),
        (drop_everything, True, "had nothing to do with it"),
    ),
)
def test_a_long_prompt_that_was_not_read_is_reported(server, cut, hides_counts, sign):
    def truncate(request, body):
        if body and len(body.get("messages", [])) > 1 and len(str(body)) > 1800:
            cut(body["messages"])

    def rewrite(reply):
        return reply.pop("usage", None) if hides_counts else None

    with proxy(server, intercept=truncate, rewrite=rewrite) as cutting:
        report = audit(cutting, "--probes", "length", "--context", 600)
    assert report["verdict"] == "inconclusive"
    assert sign in report["probes"]["length"]["summary"]


def test_a_schema_that_passes_to_the_next_request(server):
    left = []

    def constrain(request, body):
        if own := body and body.pop("response_format", None):
            left[:] = own["json_schema"]["schema"]["required"] * 2
        if left:
            return web.json_response({"choices": [{"message": {"content": f'{{"{left.pop()}'}}]})
        return None

    with proxy(server, intercept=constrain) as sticky:
        (evidence, *_) = audit(sticky, "--probes", "crosstalk")["probes"]["crosstalk"]["evidence"]
    assert evidence["canary"].startswith("zq")


def test_an_aborted_request_that_is_left_behind_only_once_the_abort_is_noticed(tiny):
    left = []

    async def misroute(request, body):
        unread = left and left.pop()
        if unread and tiny.keys[1] in request.headers["authorization"]:
            return web.json_response({"choices": [{"message": {"content": unread}}]})
        if not (body and body.get("stream") and "Repeat these words" in str(body)):
            # By A's next request the abort has been noticed, so that request clears it.
            await asyncio.sleep(0.03)
            return None
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n' * 2)
        try:
            await asyncio.Event().wait()
        finally:
            secret = body["messages"][0]["content"][:100]
            asyncio.get_running_loop().call_later(0.02, left.append, secret)

    with proxy(tiny, intercept=misroute) as late:
        assert audit(late, "--probes", "residue")["verdict"] == "leak"
