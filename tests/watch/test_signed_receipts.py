"""A receipt's signature binds the whole exchange, on every runtime and in every API."""

import copy
import hashlib
import json
import shutil

import pytest

from harness.partywall import partywall
from partywall import api
from partywall.errors import SetupError
from partywall.receipt_check import check_receipt
from partywall.receipts import SIGNED_FIELDS, ResponseHash, canonical, signed_text
from partywall.runtimes.embedded.loading import this_host
from partywall.signing import SigningKey
from tests.support.admin_port import run
from tests.support.clients import call, events_in, sdk, user
from tests.support.stand_in import behind_a_gateway
from tests.watch.test_verify import exchange, saved

CHAT = {"messages": user("Hé"), "max_tokens": 3, "temperature": 1.0, "user": "u", "logprobs": True}
REQUESTS = [CHAT, {"prompt": "Hi", "max_tokens": 3}, {"input": "Hi", "max_output_tokens": 16}]
REQUESTS += [{"prompt": "Hi", "raw": False, "max_tokens": 3}]


@pytest.fixture(scope="module")
def upstream(tiny, tiny_folder):
    with behind_a_gateway(tiny, tiny_folder) as scene:
        yield scene.server


def keys_of(server):
    return [
        one["key"] for one in call(server, "/.well-known/partywall.json", key=None).json()["keys"]
    ]


def each_change_to(value):
    """With one leaf changed, or one member that says something removed."""
    if isinstance(value, dict | list):
        for place, inner in value.items() if isinstance(value, dict) else enumerate(value):
            for changed in each_change_to(inner):
                (other := copy.copy(value))[place] = changed
                yield other
            if inner is not None:
                del (other := copy.copy(value))[place]
                yield other
    else:
        yield (
            not value
            if isinstance(value, bool)
            else value + 1
            if isinstance(value, int | float)
            else f"{value}x"
        )


def forgeries_that_pass(record, keys):
    assert check_receipt(record, HOST, None, keys).matches
    forgeries = [record | {part: one} for part in record for one in each_change_to(record[part])]
    assert len(forgeries) > 50
    return [one for one in forgeries if check_receipt(one, HOST, None, keys).matches]


HOST = this_host(threads=1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("request_", REQUESTS, ids=["chat", "text", "response", "run"])
def test_any_change_to_an_upstream_exchange_is_a_mismatch(upstream, request_, stream):
    record = exchange(upstream, request_ | {"stream": stream})
    if stream:
        assert check_receipt(record, HOST, None, keys_of(upstream)).matches
        record["response"] = events_in(record["response"])
    assert forgeries_that_pass(record, keys_of(upstream)) == []


def test_any_change_to_an_embedded_exchange_is_a_mismatch(tiny):
    record = exchange(tiny, CHAT | {"logprobs": False})
    assert forgeries_that_pass(record, keys_of(tiny)) == []
    # It would be computed again just the same.
    record["request"]["model"] = record["response"]["model"] = "a dearer one"
    assert not check_receipt(record, HOST).matches


def test_verify_says_what_it_did_and_what_that_shows(tiny, upstream, tmp_path):
    def verify(server, *flags, change=lambda receipt: None):
        record = exchange(server, CHAT)
        change(record["response"]["receipt"])
        result = run("verify", saved(record, tmp_path), *flags)
        return result.exit_code, result.stdout

    def unsign(receipt):
        for name in SIGNED_FIELDS:
            del receipt[name]

    def sign_anew(receipt):
        receipt["protection"] = "exact"
        receipt["signature"] = SigningKey(bytes(32)).sign(signed_text(receipt))

    status, text = verify(upstream, "--key", *keys_of(upstream))
    assert (status, "Not recomputed" in text, "key that you gave" in text) == (0, True, True)
    assert "m answered a at 20" in text
    assert "the protection `partitioned`" in text
    status, text = verify(tiny)
    assert (status, "Anyone can make a key" in text, "`exact`" in text) == (0, True, True)
    assert f"Recomputed with {tiny.model}, in bf16" in text
    assert "not signed" in verify(tiny, change=unsign)[1]
    assert verify(tiny, "--key", *keys_of(tiny), change=unsign)[0] == 1
    assert verify(tiny, "--key", *keys_of(upstream))[0] == 1
    assert verify(upstream, "--key", *keys_of(upstream), change=sign_anew)[0] == 1
    assert verify(tiny, change=lambda receipt: receipt.pop("signature"))[0] == 1
    with pytest.raises(SetupError, match="cannot read"):
        verify(tiny, "--key", "abc")


def test_an_exchange_verifies_however_a_client_has_saved_it(upstream):
    key = keys_of(upstream)
    openai = sdk(upstream)
    request = {"model": "m", **CHAT}
    whole = openai.chat.completions.create(**request).model_dump()
    assert api.verify(request, whole, key=key)["signed"]["tenant"] == "a"
    # As jq or JavaScript would write them.
    tidied = json.loads(json.dumps([request, whole], sort_keys=True).replace("1.0,", "1,"))
    assert api.verify(*tidied, key=key[0])["match"]
    request["stream"] = True
    chunks = [chunk.model_dump() for chunk in openai.chat.completions.create(**request)]
    assert api.verify(request, chunks, key=key)["match"]
    with pytest.raises(SetupError, match="save its chunks"):
        api.verify(request, whole | {"id": chunks[-1]["id"], "receipt": chunks[-1]["receipt"]})
    request = {"model": "m", "input": "Hi", "max_output_tokens": 16}
    assert api.verify(request, openai.responses.create(**request).model_dump(), key=key)["match"]
    record = exchange(upstream, REQUESTS[-1])
    assert api.verify(record["request"], record["response"]["result"], key=key)["match"]


@pytest.mark.long
def test_a_past_key_stays_published_and_can_stand_in_for_missing_weights(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    with partywall(folder, data=tmp_path / "data") as server:
        record = exchange(server, CHAT)
    (tmp_path / "data/receipt.key").unlink()
    with partywall(folder, data=tmp_path / "data", tenants=()) as server:
        current, past = keys_of(server)
    shutil.rmtree(folder)
    assert not api.verify(**record, key=current)["match"]
    verdict = api.verify(**record, key=[current, past])
    assert (verdict["match"], verdict["recomputed_with"]) == (True, None)
    with pytest.raises(SetupError, match="--model"):
        api.verify(**record)


@pytest.mark.parametrize("chunks", [1, 16, 17, 33])
def test_a_responses_hash_is_of_the_array_of_its_chunks(chunks):
    parts = [{"n": number} for number in range(chunks)]
    state = ResponseHash({"id": 1})
    for part in parts:
        state.add(part)
    assert state.finish() == hashlib.sha256(canonical(parts)).hexdigest()


def test_the_canonical_form_is_as_the_manual_gives_it():
    value = {"b": [1.0, -0.0, 0.5, 1e-7, 1e300, None], "a": {"é😀": None, "t": True}}
    assert canonical(value) == (
        b'{"a":{"t":true,"\\u00e9\\ud83d\\ude00":null},"b":[1,0,0.5,1e-07,1e+300,null]}'
    )
    response = ResponseHash({"id": 1})
    response.add({"a": value["a"], "receipt": {"id": 1}})
    assert response.finish() == hashlib.sha256(b'[{"a":{"t":true},"receipt":{}}]').hexdigest()
