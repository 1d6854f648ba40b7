"""An unsound engine never serves, and `model list` says why."""

import json
import random
from contextlib import ExitStack

import numpy as np
import pytest
from aiohttp import web

from harness.models import SMALL
from harness.partywall import gateway, upstream
from harness.processes import free_port
from partywall.audit.probes.unread_prompts import Try, stands_out
from tests.support.clients import call, command, user
from tests.support.proxy import hide_cache_counts
from tests.support.published import once_tested
from tests.support.stand_in import CHAT, CONTEXT, completions_in, stand_in


def drop_salt(path):
    def intercept(request, body):
        if request.path == path:
            del body["cache_salt"]

    return intercept


def never_cache(request, body):
    if body:
        body["cache_salt"] = str(random.random())


def cut(part, longer_than):
    def intercept(request, body):
        if request.path == CHAT and len(str(body["messages"])) > longer_than:
            part(body["messages"])

    return intercept


def keep_a_little(messages):
    messages[:] = user("x")


def answer_from_noise(messages):
    """As in the incident: the count looks right, and the prompt plays no part."""
    messages[0]["content"] = "".join(random.choices("abcdef ", k=len(messages[0]["content"])))
    messages[1:] = [{**m, "content": "x" * len(m["content"])} for m in messages[1:]]


FAULTS = {
    "salt dropped on chat": ({"intercept": drop_salt(CHAT)}, "on /v1/chat/completions, one domain"),
    "salt dropped on text": (
        {"intercept": drop_salt("/v1/completions")},
        "on /v1/completions, one",
    ),
    "no counts": ({"rewrite": hide_cache_counts}, "--enable-cache-report"),
    "no cache": ({"intercept": never_cache}, "--disable-radix-cache"),
    "old": ({"version": "0.5.21"}, "upgrade it to 0.5.22"),
    "before the release": ({"version": "0.5.22rc1"}, "upgrade it to 0.5.22"),
    "no version": ({"version": None}, "gives no version"),
    "FlexKV": ({"enable_flexkv": True}, "--enable-flexkv"),
    "unknown pool": ({"max_total_num_tokens": None}, "set context"),
    "a prefill worker": ({"disaggregation_mode": "prefill"}, "list it in prefill_urls"),
    "a decode worker": ({"disaggregation_mode": "decode"}, "its prefill workers in prefill_urls"),
    "shared drafts": ({"speculative_algorithm": "NGRAM"}, "--speculative-algorithm NGRAM"),
    # Messages print longer than they tokenise, so this cuts every prompt that is too long.
    "a 200 past the context": (
        {"intercept": cut(keep_a_little, CONTEXT)},
        "it answered a prompt of",
    ),
    "a 200 that was not read": (
        {"intercept": cut(answer_from_noise, 1400)},
        "do not follow changes",
    ),
    "a 200 past the pool": ({"max_total_num_tokens": 1400}, "holds only 1400"),
}


SETTINGS = {
    "too much context": ({"context": CONTEXT + 1}, f"holds only {CONTEXT} tokens"),
    "another model": ({"upstream_model": "other"}, "set upstream_model"),
    "no way to count": ({"tokenizer": None}, "set tokenizer"),
    "another tokenizer": ({"tokenizer": SMALL}, "set tokenizer to its own"),
}


@pytest.fixture(scope="module")
def server(tiny, tiny_folder):
    """One gateway, with a model for each case and one that is sound."""
    with ExitStack() as stack:

        def table(faults, settings):
            settings = {k: v for k, v in {"tokenizer": tiny_folder, **settings}.items() if v}
            return upstream("sglang", stack.enter_context(stand_in(tiny, **faults)), **settings)

        models = {name: table(faults, {}) for name, (faults, _) in FAULTS.items()}
        models |= {name: table({}, settings) for name, (settings, _) in SETTINGS.items()}
        running = stack.enter_context(gateway({**models, "sound": table({}, {})}, key=tiny.keys[0]))
        running.listed = {model["name"]: model for model in once_tested(running)}
        yield running


@pytest.mark.parametrize("case", FAULTS | SETTINGS)
def test_it_is_refused(server, case):
    model = server.listed[case]
    reply = call(server, CHAT, {"model": case, "messages": user("Hi")})
    assert (model["state"], reply.status_code) == ("refused", 503)
    assert (FAULTS | SETTINGS)[case][1] in model["cause"]
    assert model["cause"] not in reply.text


def test_logprobs_that_are_pure_noise_are_not_taken_for_reading():
    chance = np.random.default_rng(0)

    def tries(change):
        for _ in range(6):
            first, again, *changed = chance.normal(size=(4, 10))
            moves = [abs(run - one - change).mean() for run in (first, again) for one in changed]
            yield Try(abs(first - again).mean(), min(moves))

    def passes(change):
        made = list(tries(change))
        return any(stands_out(made[:count]) for count in range(1, 7))

    assert not any(passes(change=0) for _ in range(3000))
    assert all(passes(change=6) for _ in range(300))
    assert stands_out([Try(noise=0, move=1e-6)])  # an exact engine needs one try
    assert not stands_out([Try(noise=0, move=0)] * 6)


def test_a_sound_engine_serves_beside_them(server):
    assert call(server, "/v1/completions", {"model": "sound", "prompt": "a"}).status_code == 200
    assert "sk-engine" not in json.dumps(server.listed) + server.output()


def test_a_control_that_fails_under_load_is_tried_again(tiny, in_front_of):
    chance = random.Random(0)

    def overloaded(request, body):
        # Health checks come in between, at no fixed place.
        number = len(completions_in(engine))
        if body and number < 26 and chance.random() < 0.5:
            never_cache(request, body)
        return web.Response(status=503) if body and number == 10 else None

    with stand_in(tiny, overloaded) as engine, in_front_of(engine) as server:
        assert call(server, "/ready").status_code == 200


def test_a_dead_engine_and_a_wrong_key(tiny):
    dead = {"runtime": "vllm", "urls": [f"http://127.0.0.1:{free_port()}"]}
    with gateway({"dead": dead, "locked": upstream("sglang", tiny)}, key="wrong") as server:
        once_tested(server)
        listing = command("model", "list", *server.flags).stdout
    assert "connection refused" in listing
    assert "HTTP 401; check api_key_env" in listing
