"""The audit, aimed straight at real engines."""

import pytest

from harness.partywall import audit
from harness.peers import llamacpp, sglang, vllm
from tests.support.proxy import hide_cache_counts, proxy

pytestmark = pytest.mark.peers

STOCK = [
    pytest.param(llamacpp, id="llamacpp"),
    pytest.param(lambda: vllm("--enable-prompt-tokens-details"), id="vllm"),
    pytest.param(lambda: sglang("--enable-cache-report"), id="sglang"),
]


@pytest.fixture(scope="module", params=STOCK)
def stock(request):
    with request.param() as engine:
        yield engine


def test_it_finds_the_shared_cache(stock):
    assert audit(stock, "--probes", "shared-cache")["verdict"] == "leak"


def test_it_finds_it_from_timing_alone(stock):
    with proxy(stock, rewrite=hide_cache_counts) as hidden:
        probe = audit(hidden, "--probes", "shared-cache")["probes"]["shared-cache"]
    requests = probe["requests"] - probe["control_requests"]
    tokens = probe["tokens"] - probe["control_tokens"]
    print(f"from timing alone: {requests} requests, {tokens} tokens")
    assert probe["evidence"][0]["p_value"] <= 1e-8
    assert requests <= 120
    assert tokens <= 100_000


def test_no_false_alarm_with_the_cache_off():
    with llamacpp("--no-cache-prompt", "--cache-ram", 0, "--ctx-size", 8192, "-np", 4) as engine:
        report = audit(engine, "--context", 2048)
    print(
        {name: (p["verdict"], p["summary"], p["warnings"]) for name, p in report["probes"].items()}
    )
    assert {p["verdict"] for p in report["probes"].values()} == {"no_leak_found", "skipped"}
    assert report["probes"]["shared-cache"]["verdict"] == "skipped"
    assert report["verdict"] == "inconclusive"
