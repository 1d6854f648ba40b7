"""The audit's requests against the real SDKs', its reading of replies, and URLs as pasted."""

import asyncio

import pytest
from anthropic import Anthropic
from anthropic.types import Message
from cloudflare import Cloudflare
from openai import AzureOpenAI
from openai.types.chat import ChatCompletion

from partywall import api
from partywall.audit.audit_target import make_target
from partywall.audit.calls import CHAT, Call, Reply
from partywall.audit.http import connect
from partywall.audit.wire_formats import WIRE_FORMATS
from tests.audit.hosted import AZURE_VERSION, KEYS, MODEL, hosted, verdicts

MARKED = [{"type": "text", "text": "a b c d", "cache_control": {"type": "ephemeral"}}]
ASKED = [{"role": "user", "content": "one two"}]


def target_of(url, api="openai", model=MODEL):
    return make_target(url, None, dict(zip("ab", KEYS, strict=True)), model=model, api=api)


def sent_by_the_audit(provider, **body):
    target = target_of(provider.base_url, provider.provider.api)
    call = Call("A", CHAT, {"model": MODEL, **body}, key_header=provider.provider.key_header)

    async def send():
        async with connect(target.urls, target.keys, 60, wire_format=target.wire_format) as http:
            return await http.send(call)

    return asyncio.run(send())


def same_request(theirs, ours, header):
    assert (theirs.path.replace("%2F", "/"), theirs.body) == (ours.path, ours.body)
    assert theirs.headers[header] == ours.headers[header]


@pytest.mark.parametrize("stream", [False, True])
def test_it_asks_and_reads_as_anthropics_sdk_does(stream):
    with hosted(api="anthropic", caches={"part": False}) as provider:
        messages = Anthropic(base_url=provider.origin, api_key=KEYS[0]).messages
        asked = {"model": MODEL, "max_tokens": 9, "system": MARKED, "messages": ASKED}
        Message.model_validate(messages.create(**asked).to_dict())
        if stream:
            with messages.stream(**asked) as events:
                message = events.get_final_message()
        else:
            message = messages.create(**asked, stream=False)
        chat = [{"role": "system", "content": MARKED}, *ASKED]
        reply = sent_by_the_audit(provider, max_tokens=9, messages=chat, stream=stream)
    same_request(*provider.seen[-2:], "authorization")
    usage = message.usage
    assert reply.text.split()[1:] == message.content[0].text.split()[1:] == ["one", "two"]
    assert reply.cached_tokens == usage.cache_read_input_tokens == 4
    assert reply.prompt_tokens == usage.input_tokens + 4
    assert (reply.completion_tokens, reply.is_complete) == (usage.output_tokens, True)


def test_it_asks_as_azures_client_does():
    with hosted(azure=True, key_header="api-key") as provider:
        client = AzureOpenAI(
            azure_endpoint=provider.origin,
            azure_deployment="large",
            api_version=AZURE_VERSION,
            api_key=KEYS[0],
        )
        asked = {"messages": ASKED, "max_completion_tokens": 9, "temperature": 0}
        completion = client.chat.completions.create(model=MODEL, **asked)
        reply = sent_by_the_audit(provider, **asked)
    same_request(*provider.seen, "api-key")
    assert "authorization" not in provider.seen[-1].headers
    assert (
        reply.text == ChatCompletion.model_validate(completion.to_dict()).choices[0].message.content
    )


@pytest.mark.parametrize("completion_shaped", [False, True])
def test_it_asks_and_reads_as_cloudflares_sdk_does(completion_shaped):
    with hosted(api="workers-ai", completion_shaped=completion_shaped) as provider:
        client = Cloudflare(base_url=f"{provider.origin}/client/v4", api_token=KEYS[0])
        asked = {"messages": ASKED, "max_tokens": 9, "temperature": 0}
        result = client.ai.run(MODEL, account_id="A", **asked)
        replies = [sent_by_the_audit(provider, **asked | more) for more in ({}, {"stream": True})]
    same_request(*provider.seen[:2], "authorization")
    text = result["choices"][0]["message"]["content"] if completion_shaped else result["response"]
    expected = (text, result["usage"]["prompt_tokens"])
    assert [(reply.text, reply.prompt_tokens) for reply in replies] == [expected] * 2


def test_it_audits_partywalls_own_ai_run(tiny):
    of_a, of_b = (f"{tiny.origin}/client/v4/accounts/{tenant}/ai/run" for tenant in "ab")
    options = {"api": "workers-ai", "base_url_b": of_b, "probes": ["errors"]}
    report = api.audit(of_a, tiny.model, *tiny.keys, **options)
    assert (report["verdict"], report["context"]) == ("no_leak_found", 2048)


@pytest.mark.parametrize(
    "behaviour",
    [
        {"key_header": "api-key"},  # Azure behind a name of the customer's
        {"azure": True},  # a token from Entra ID
        {"api": "anthropic"},
        {"api": "anthropic", "key_header": "x-api-key"},
    ],
    ids=str,
)
def test_it_finds_the_header_that_takes_the_key(behaviour):
    with hosted(context=256, **behaviour) as provider:
        assert verdicts(provider.audit(probes=["errors"])) == {"errors": "no_leak_found"}


AZURE = "https://acme.openai.azure.com"
ACCOUNT = "https://api.cloudflare.com/client/v4/accounts/1"
DEPLOYED = "/openai/deployments/m/chat/completions?api-version=2"
PASTED = {
    ("openai", AZURE, DEPLOYED): [
        DEPLOYED,
        "/openai/deployments/m/?api-version=2",
        "/openai/responses?api-version=2",
        "?api-version=2",
    ],
    ("openai", AZURE, "/openai/v1/chat/completions"): ["", "/", "/openai/v1/", "/openai"],
    ("anthropic", "https://example.com/a", "/v1/messages"): ["", "/v1/", "/v1/messages"],
    ("workers-ai", ACCOUNT, "/ai/run/m"): ["", "/ai", "/ai/v1", "/ai/run/", "/ai/run/m"],
}


@pytest.mark.parametrize(("name", "start", "meant"), PASTED)
def test_urls_as_people_paste_them(name, start, meant):
    for ending in PASTED[name, start, meant]:
        target = target_of(f" {start}{ending}\n", name, "m")
        call = Call("A", CHAT, {"model": "m", "messages": ASKED})
        assert str(target.wire_format.request(target.urls["A"], call).url) == start + meant


@pytest.mark.parametrize(
    ("behaviour", "options", "cause"),
    [
        ({}, {"api": "gemini"}, "no API 'gemini'; there are openai, anthropic, workers-ai"),
        ({}, {"api": "workers-ai"}, "--base-url must name the account"),
        ({"api": "workers-ai"}, {"model": "@acme/small"}, "names another model"),
        ({"api": "workers-ai"}, {"base_url_b": None}, r"KEY_B \(HTTP 403, 5403\).*--base-url-b"),
        ({"api": "anthropic"}, {"api": "openai"}, "check --model and --api"),
        ({"api": "anthropic"}, {"keys": ("a", "b")}, "KEY_A .HTTP 401, authentication_error"),
        ({"refused": ("messages",)}, {}, "HTTP 400, unsupported_parameter"),
    ],
)
def test_what_keeps_it_from_running(behaviour, options, cause):
    with hosted(**behaviour) as provider, pytest.raises(api.SetupError, match=cause):
        provider.audit(**options)


def test_a_deployments_url_with_no_version_is_explained():
    with hosted(azure=True) as provider, pytest.raises(api.SetupError, match="api-version="):
        provider.audit(provider.base_url.partition("?")[0])


def test_workers_ai_may_parse_a_reply_or_fail_with_a_200():
    parsed = Reply(200)
    failed = Reply(200)
    WIRE_FORMATS["workers-ai"]().absorb(parsed, {"result": {"response": {"a": 1}}})
    WIRE_FORMATS["workers-ai"]().absorb(failed, {"success": False, "result": {"response": "a"}})
    assert (parsed.text, parsed.ok, failed.ok) == ('{"a": 1}', True, False)


@pytest.mark.parametrize("name", WIRE_FORMATS)
def test_no_shape_of_reply_raises_or_hides_a_string(name):
    places = "result response choices content message delta usage errors properties content_block"
    for odd in ("secret", ["secret"], [{"text": ["secret"]}], {"secret": None}):
        for outer in places.split():
            for document in ({outer: odd}, {outer: dict.fromkeys(places.split(), odd)}, odd):
                WIRE_FORMATS[name]().absorb(reply := Reply(200), document)
                assert "secret" in reply.strings
