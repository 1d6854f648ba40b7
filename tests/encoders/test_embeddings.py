"""Vectors and rankings from real weights, through each API and its own clients."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import cloudflare
import httpx
import numpy as np
import pytest
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from openai.types import EmbeddingCreateParams

from harness.models import MINILM, RERANKER, folder_of
from partywall.api import verify
from partywall.gateway.apis.openai.embeddings import EmbeddingsBody
from tests.support.clients import call, command, eventually, fresh_text, metric, sdk, user
from tests.support.encoders import (
    LONG,
    PASSAGES,
    QUESTION,
    embed,
    logits_of,
    rerank,
    scores,
    vectors,
)
from tests.support.reloading import service_of

HELLO_WORLD = [101, 7592, 2088, 102]
# The same words, as LangChain's tiktoken has them.
IN_TIKTOKEN = [15339, 1917]


def workers_ai(server):
    return cloudflare.Cloudflare(
        base_url=f"{server.origin}/client/v4",
        api_token=server.keys[0],
        max_retries=0,
        http_client=httpx.Client(trust_env=False),
    ).ai


def run(server, model, **body):
    path = f"/client/v4/accounts/a/ai/run/{model}"
    return call(server, path, content=json.dumps(body))


@pytest.mark.long
def test_results_and_truncation_are_those_of_sentence_transformers(search, ranker, sbert):
    texts = [*PASSAGES, LONG]
    theirs = sbert.SentenceTransformer(str(folder_of(MINILM)), device="cpu").encode(texts)
    assert np.abs(vectors(search, texts, truncate=True) - theirs).max() < 2e-3
    model = sbert.CrossEncoder(str(folder_of(RERANKER)), device="cpu")
    for query in (QUESTION, LONG[:1500], LONG):
        ours = logits_of(scores(ranker, texts, query=query, truncate=True))
        assert np.abs(ours - model.predict([(query, text) for text in texts])).max() < 0.05


def test_openais_sdk_gets_the_same_vector_in_every_form(search):
    create = sdk(search).embeddings.create
    packed = create(model=search.model, input=["hello world", QUESTION], user="ann")
    assert [(one.index, len(one.embedding)) for one in packed.data] == [(0, 384), (1, 384)]
    assert (packed.usage.prompt_tokens, packed.usage.total_tokens) == (13, 13)
    expected = packed.data[0].embedding
    for given in ("hello world", HELLO_WORLD, [HELLO_WORLD]):
        (one,) = create(model=search.model, input=given, encoding_format="float").data
        assert one.embedding == expected
    (short,) = create(model=search.model, input="hello world", dimensions=64).data
    assert short.embedding == pytest.approx(np.array(expected[:64]) / math.hypot(*expected[:64]))
    assert EmbeddingCreateParams.__annotations__.keys() <= EmbeddingsBody.served
    assert [one.task for one in sdk(search).models.list()] == ["embed", "rank", "generate"]


def test_a_vector_has_the_same_bits_beside_any_others(search):
    texts = [fresh_text(words) for words in (1, 5, 17, 40, 3, 90)]
    alone = np.concatenate([vectors(search, text) for text in texts])
    with ThreadPoolExecutor(6) as pool:
        turns = [(texts[n:] + texts[:n], n % 2) for n in range(6)]
        together = pool.map(lambda turn: vectors(search, *turn), turns)
        for n, batch in enumerate(together):
            assert np.array_equal(batch, np.roll(alone, -n, axis=0))


def test_a_ranking_is_best_first_however_its_documents_are_written(ranker):
    results = rerank(ranker).json()["results"]
    assert [one["index"] for one in results] == [1, 2, 0]
    assert 1 > results[0]["relevance_score"] > 0.99 > 0.01 > results[2]["relevance_score"] > 0
    assert results[0].keys() == {"index", "relevance_score"}
    body = {"query": QUESTION, "documents": [{"text": text, "id": 7} for text in PASSAGES]}
    reply = call(ranker, "/v2/rerank", body | {"top_n": 2, "return_documents": True})
    assert reply.json()["results"] == [
        one | {"document": {"text": PASSAGES[one["index"]]}} for one in results[:2]
    ]
    assert reply.headers["partywall-ignored"] == "documents[].id"


def test_only_what_the_caller_names_is_cut(search, ranker):
    refused = embed(search, ["short", LONG]).json()["error"]
    assert (refused["code"], refused["param"]) == ("context_length_exceeded", "input")
    assert "is 256 tokens, but `input[1]` has 1202" in refused["message"]
    for asked in ({"truncate": True}, {"truncate": "END"}, {"truncate_prompt_tokens": -1}):
        assert embed(search, LONG, **asked).json()["usage"]["prompt_tokens"] == 256
    words = "one two three four"
    start, end = vectors(search, ["one two", "three four"])
    assert np.array_equal(vectors(search, words, truncate_prompt_tokens=4)[0], start)
    assert np.array_equal(
        vectors(search, words, truncate_prompt_tokens=4, truncation_side="left")[0], end
    )
    ids = [101, 7592, *[2088] * 400, 102]
    assert np.array_equal(
        vectors(search, ids, truncate_prompt_tokens=4), vectors(search, HELLO_WORLD)
    )

    assert "has 1210 with the query" in rerank(ranker, [LONG]).json()["error"]["message"]
    expected = scores(ranker, ["one two"], query="what is")
    cut = scores(ranker, [words], max_tokens_per_doc=2, max_tokens_per_query=2)
    assert np.array_equal(cut, expected)
    assert np.array_equal(scores(ranker, [words], truncate_prompt_tokens=7), expected)
    assert rerank(ranker, [LONG], max_tokens_per_doc=4096).json()["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("embeddings", {"input": []}, "cannot be empty"),
        ("embeddings", {"input": ["a", ""]}, "cannot be empty"),
        ("embeddings", {"input": ["a", [101, 102]]}, "a list of either kind"),
        ("embeddings", {"input": {"text": "a"}}, "it should be a string"),
        ("embeddings", {"input": ["a"] * 2049}, "2,048 inputs"),
        ("embeddings", {"input": ["a"] * 2048}, "Send at most 1,365 inputs"),
        ("embeddings", {"input": "a" * 40_000}, "40000 characters"),
        ("embeddings", {"input": [IN_TIKTOKEN]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [101, 30522, 102]}, "outside the vocabulary"),
        ("embeddings", {"input": "a", "dimensions": 385}, "only 384 dimensions"),
        ("embeddings", {"input": "a", "dimension": 8}, "did you mean `dimensions`"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "'float' or 'base64'"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "leaves no room"),
        ("embeddings", {"input": "a", "stream": True}, "all at once"),
        ("embeddings", {"input": "a", "model": "@acme/rank"}, "use /v1/rerank"),
        ("embeddings", {"input": "a", "model": "@acme/chat"}, "use /v1/chat/completions"),
        ("chat/completions", {"messages": user("a")}, "use /v1/embeddings"),
        ("rerank", {"query": "a", "documents": ["b"]}, "use /v1/embeddings"),
        ("rerank", {"query": "", "documents": ["b"]}, "`query`"),
        ("rerank", {"query": "a", "documents": []}, "`documents`"),
        ("rerank", {"query": "a", "documents": [{"image": "x"}]}, "only text"),
        ("rerank", {"query": "a" * 5000, "documents": ["b"] * 2000}, "Send fewer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_its_cause(search, path, body, words):
    reply = call(search, f"/v1/{path}", body)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


def test_workers_ais_sdk_embeds_ranks_and_finds_each_task(search, ranker):
    ai = workers_ai(search)
    result = ai.run(search.model, account_id="a", text=PASSAGES)
    assert (result["shape"], result["data"]) == ([3, 384], vectors(search, PASSAGES).tolist())
    mean, first = (run(search, search.model, text="Hi", pooling=one) for one in ("mean", "cls"))
    assert mean.json()["result"]["data"] == vectors(search, "Hi").tolist()
    assert first.json()["result"]["pooling"] == "cls"
    assert first.json()["result"]["data"] != mean.json()["result"]["data"]
    assert run(search, search.model, text=LONG, truncate_inputs=True).is_success

    contexts = [{"text": text} for text in PASSAGES]
    ranking = run(search, ranker.model, query=QUESTION, contexts=contexts, top_k=1).json()["result"]
    assert ranking["response"] == [{"id": 1, "score": scores(ranker)[1]}]
    with pytest.raises(cloudflare.BadRequestError, match="send `query` and `contexts`"):
        ai.run(ranker.model, account_id="a", prompt="Hi")
    tasks = {"Text Embeddings": search.model, "Text Classification": ranker.model}
    for task, name in tasks.items():
        assert [one["name"] for one in ai.models.list(account_id="a", task=task)] == [name]


def test_a_langchain_rag_chain_answers_from_its_documents(search):
    place = {"base_url": search.base_url, "api_key": search.keys[0]}
    place |= {"http_client": httpx.Client(trust_env=False)}
    embeddings = OpenAIEmbeddings(model=search.model, check_embedding_ctx_length=False, **place)
    notes = [*PASSAGES, "The office cat is called Biscuit.", "Invoices are due in thirty days."]
    retriever = InMemoryVectorStore.from_texts(notes, embeddings).as_retriever(
        search_kwargs={"k": 1}
    )
    chain = (
        {"context": retriever | (lambda found: found[0].page_content)}
        | {"question": RunnablePassthrough()}
        | ChatPromptTemplate.from_template("{context}\n\n{question}")
        | ChatOpenAI(model="@acme/chat", temperature=0, max_tokens=12, **place)
        | StrOutputParser()
    )
    assert "Biscuit" in chain.invoke("What is the name of the office cat?")


def test_tokens_are_charged_counted_and_limited_and_no_text_is_kept(search, ranker):
    secret = fresh_text(20)
    assert embed(search, [secret, "hello world"], key=2).json()["usage"]["total_tokens"] == 26
    assert embed(search, secret + LONG, key=2).status_code == 400
    (row,) = eventually(lambda: call(search, "/v1/account/usage", key=2).json()["data"])
    assert (row["prompt_tokens"], Decimal(row["cost"])) == (26, Decimal("0.02") * 26 / 10**6)
    assert metric(search, "partywall_tokens_total", tenant="c", kind="prompt") == 26
    duration = "gen_ai_server_request_duration_seconds_count"
    assert metric(search, duration, gen_ai_operation_name="embeddings") > 0
    stored = b"".join(file.read_bytes() for file in search.data.glob("partywall.db*"))
    assert secret.encode() not in stored + search.output().encode()

    with service_of(search) as service:
        service.change_tenant("c", {"tokens_per_minute": 100})
    eventually(lambda: "x-ratelimit-limit-tokens" in embed(search, "a", key=2).headers)
    # The query counts once for each document.
    assert rerank(ranker, ["a"] * 2, key=2).json()["usage"]["total_tokens"] == 22
    assert rerank(ranker, ["a"] * 20, key=2).json()["error"]["code"] == "rate_limit_exceeded"


def test_verify_computes_vectors_and_scores_again(search, ranker, tmp_path):
    key = call(search, "/.well-known/partywall.json").json()["keys"][0]["key"]
    request = {"model": search.model, "input": PASSAGES, "dimensions": 32}
    response = sdk(search).embeddings.create(**request).model_dump()
    result = verify(request, response, key=key)
    assert result["match"]
    assert result["recomputed_with"]["source"] == MINILM
    other = verify(request | {"input": PASSAGES[::-1]}, response)
    assert other["differences"] == ["the results differ"]
    response["data"][2]["embedding"][5] *= 1.0001
    assert verify(request, response)["differences"] == ["the results differ"]

    request = {"query": QUESTION, "contexts": [{"text": text} for text in PASSAGES]}
    result = run(search, ranker.model, **request).json()["result"]
    (file := tmp_path / "saved.json").write_text(
        json.dumps({"request": request, "response": result})
    )
    assert command("verify", file).stdout.startswith("Match: the scores follow from the request")
    result["response"].reverse()
    assert not verify(request, result)["match"]
