"""An unsound engine never serves, and `model list` says why."""

import json
import random

import pytest
from aiohttp import web

from harness.partywall import gateway, upstream
from harness.processes import free_port
from tests.support.clients import call, command, records, user
from tests.support.proxy import hide_cache_counts
from tests.support.stand_in import CHAT, CONTEXT, stand_in


def cause_of_refusal(server):
    (model,) = records("model", "list", *server.flags)
    assert model["state"] == "refused"
    assert call(server, "/ready").status_code == 503
    reply = call(server, CHAT, {"messages": user("Hi")})
    assert (reply.status_code, model["cause"] in reply.text) == (503, False)
    assert "sk-engine" not in json.dumps(model) + server.output()
    return model["cause"]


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
    "unknown pool": ({"disaggregation_mode": "decode"}, "set context"),
    "a 200 past the context": ({"intercept": cut(keep_a_little, 2200)}, "it answered a prompt of"),
    "a 200 past the pool": ({"max_total_num_tokens": 1400}, "holds only 1400"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_refused(tiny, in_front_of, fault):
    settings, cause = FAULTS[fault]
    with stand_in(tiny, **settings) as engine, in_front_of(engine) as server:
        assert cause in cause_of_refusal(server)


def test_a_prompt_within_the_context_that_is_not_read(tiny, in_front_of):
    def ignore(request, body):
        if request.path == CHAT and len(body["messages"]) > 1 and len(str(body)) > 1400:
            answer_from_noise(body["messages"])

    with stand_in(tiny, ignore) as engine, in_front_of(engine) as server:
        assert "do not follow changes" in cause_of_refusal(server)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context": CONTEXT + 1}, f"holds only {CONTEXT} tokens"),
        ({"upstream_model": "other"}, "set upstream_model"),
        ({"tokenizer": None}, "set tokenizer"),
        ({"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "set tokenizer to its own"),
    ],
)
def test_settings_that_do_not_fit_the_engine(tiny, in_front_of, settings, cause):
    with stand_in(tiny) as engine, in_front_of(engine, **settings) as server:
        assert cause in cause_of_refusal(server)


def test_a_control_that_fails_under_load_is_tried_again(tiny, in_front_of):
    chance = random.Random(0)

    def overloaded(request, body):
        if body and len(engine.seen) < 30 and chance.random() < 0.5:
            never_cache(request, body)
        return web.Response(status=503) if len(engine.seen) == 14 else None

    with stand_in(tiny, overloaded) as engine, in_front_of(engine) as server:
        assert call(server, "/ready").status_code == 200


def test_a_dead_engine_and_a_wrong_key(tiny):
    dead = {"runtime": "vllm", "urls": [f"http://127.0.0.1:{free_port()}"]}
    with gateway({"dead": dead, "locked": upstream("sglang", tiny)}, key="wrong") as server:
        listing = command("model", "list", *server.flags).stdout
    assert "connection refused" in listing
    assert "HTTP 401; check api_key_env" in listing
