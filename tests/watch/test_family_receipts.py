"""Each family through a real server: its cache hits, and its receipts verify."""

import pytest

from harness.models import MIXTURE
from harness.partywall import gateway
from partywall.receipt_check import check_receipt
from partywall.runtimes.embedded.loading import this_host
from tests.support.clients import call, user
from tests.support.families import FAMILIES
from tests.support.tiny import write_tiny_model

TEXT = "A wall between two houses belongs to both, and lets nothing through. " * 3


def exchange(server, model):
    request = {"model": model, "messages": user(TEXT), "max_tokens": 24, "n": 2, "logprobs": True}
    reply = call(server, "/v1/chat/completions", request)
    assert reply.status_code == 200, reply.text
    return {"request": request, "response": reply.json()}


def check(server, model):
    first, repeat = (exchange(server, model) for _ in range(2))
    hits = [one["response"]["usage"]["prompt_tokens_details"] for one in (first, repeat)]
    assert hits[0]["cached_tokens"] == 0 < hits[1]["cached_tokens"]
    assert check_receipt(repeat, this_host("portable", 1)).matches
    return repeat["response"]["receipt"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: str(write_tiny_model(tmp_path_factory.mktemp("family"), **config))
        for name, config in FAMILIES.items()
    }


@pytest.fixture(scope="module")
def families(folders):
    settings = {"context": 512, "cache_mb": 16, "replay": "hold"}
    with gateway(dict.fromkeys(folders.values(), settings), "--threads", 1) as server:
        yield server


@pytest.mark.parametrize("name", FAMILIES)
def test_its_receipts_verify(families, folders, name):
    # SmolLM3 needs no operation that Llama does not.
    assert check(families, folders[name])["arithmetic"] == (1 if name == "smollm3" else 3)


def test_so_do_those_of_a_model_whose_state_is_as_large_as_a_real_ones(tmp_path):
    heads = {"linear_key_head_dim": 1024, "linear_value_head_dim": 1024}
    model = str(write_tiny_model(tmp_path, **FAMILIES["qwen3.5"] | heads))
    with gateway({model: {"context": 16}}, "--threads", 1) as server:
        request = {"model": model, "prompt": "Hi", "max_tokens": 2}
        response = call(server, "/v1/completions", request).json()
    assert check_receipt({"request": request, "response": response}, this_host()).matches


@pytest.mark.long
def test_so_do_those_of_the_real_mixture():
    with gateway({MIXTURE: {"weights": "q8", "context": 512, "replay": "hold"}}) as server:
        assert check(server, MIXTURE)["arithmetic"] == 3
