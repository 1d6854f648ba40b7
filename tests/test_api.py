"""The public Python interface, and what the command says of itself."""

import asyncio

import pytest

from partywall import api
from tests.support.clients import call, command


def test_the_public_names():
    assert api.__all__ == ["SetupError", "audit", "verify"]


def test_verify(tiny):
    request = {"model": tiny.model, "prompt": "a"}
    response = call(tiny, "/v1/completions", request).json()
    assert api.verify(request, response) == {"match": True, "differences": []}
    assert not api.verify(request | {"prompt": "b"}, response)["match"]
    with pytest.raises(api.SetupError, match="no receipt"):
        api.verify(request, {"choices": []})


def test_audit_with_or_without_a_running_loop(tiny):
    def audit(*keys):
        return api.audit(tiny.base_url, tiny.model, *keys, probes=["errors"])

    async def as_in_a_notebook():
        return audit(*tiny.keys)

    for report in (audit(*tiny.keys), asyncio.run(as_in_a_notebook())):
        assert (report["verdict"], report["probes"][0]["name"]) == ("no_leak_found", "errors")
    with pytest.raises(api.SetupError, match="key_a and key_b are the same"):
        audit("one", "one")


def test_version_and_completion():
    assert command("--version").stdout.startswith("partywall 0.")
    asked = {"_PARTYWALL_COMPLETE": "complete_bash", "COMP_WORDS": "partywall tenant p"}
    assert command(env=asked | {"COMP_CWORD": "2"}).stdout.split() == ["purge"]


@pytest.mark.parametrize(
    "options",
    [{"context": -5}, {"probes": []}, {"max_requests": 0}, {"max_tokens": "1"}, {"timeout": 0}],
    ids=str,
)
def test_the_audit_checks_what_the_command_does(tiny, options):
    with pytest.raises(api.SetupError, match=r"must be a number|no probe"):
        api.audit(tiny.base_url, tiny.model, *tiny.keys, **{"probes": ["length"], **options})
