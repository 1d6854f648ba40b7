"""Speculation changes no bit, saves steps where a reply repeats, and backs off elsewhere."""

from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.models import SMALL, folder_of
from harness.partywall import gateway
from partywall.config import EmbeddedConfig
from partywall.engine.speculation.prompt_lookup import PromptLookup
from partywall.engine.tokenizer import Tokenizer
from partywall.errors import SetupError
from partywall.runtimes.embedded.loading import load_model, this_host
from tests.support.clients import call, user
from tests.support.engine import Recorded, domain_of, load, random_tokens, run, solo
from tests.support.families import FAMILIES
from tests.support.speculation import speculating
from tests.support.tiny import write_tiny_model

A = domain_of("a")
PASSAGE = (
    "A party wall stands on the line between two houses. Each owner may lean on it, but neither "
    "may cut a door in it, and a fire on one side must never reach the other."
)


def guessed(tokens, count=4):
    return [guess.token for guess in islice(PromptLookup(tokens).guesses(), count)]


def test_lookup_follows_the_latest_of_the_longest_matches():
    assert guessed([1, 2, 3, 4, 9, 1, 2, 3, 5, 9, 2, 3, 6, 8, 1, 2, 3], 2) == [5, 9]
    assert guessed([7, 1, 2, 1, 2]) == [1, 2, 1, 2]
    assert guessed([1, 2, 3, 2]) == [3, 2, 3, 2]
    assert guessed([1, 2, 3]) == guessed([5]) == []


@pytest.mark.parametrize(
    ("edit", "rest"),
    [([99], [6, 7]), ([98, 99, 5], [6, 7]), ([8], [9, 10]), ([98, 99], [])],
    ids=["replaced", "inserted", "deleted", "left"],
)
def test_lookup_goes_on_with_a_quotation_after_an_edit(edit, rest):
    # The last 5 and 8 are followed by something else, so it is not by those alone.
    lookup = PromptLookup([*range(12), 5, 50, 8, 80])
    for token in [*range(5), *edit]:
        lookup.add(token)
    assert [guess.token for guess in islice(lookup.guesses(), 2)] == rest


@given(st.lists(st.integers(0, 4), min_size=1), st.lists(st.integers(0, 6), min_size=30))
def test_lookup_guesses_only_what_it_has_read(prompt, reply):
    lookup = PromptLookup(prompt)
    for count, token in enumerate(reply, 1):
        lookup.add(token)
        for guess in islice(lookup.guesses(), 40):
            assert guess.token in prompt + reply[:count]
            assert 0 < guess.chance < 1


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_reply_that_quotes_takes_few_steps_and_has_the_same_bits(real_model, temperature):
    prompt = Tokenizer(folder_of()).encode(f"{PASSAGE}\n" * 2 + "A party", add_special_tokens=False)
    sequence = Recorded(real_model, A, prompt, 36, temperature=temperature)
    run(scheduler := speculating(real_model, pages=10), sequence)
    assert sequence.outcome == solo(real_model, sequence)
    assert len(scheduler.rows) <= 36 / 3


@pytest.mark.parametrize("family", ["granite-moe", "gemma4", "mistral", "glm"])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 3, "frequency_penalty": 0.2}])
def test_a_draft_model_changes_no_bit(tmp_path, family, options):
    """It is the same model, in 8 bits and with no window, so it is often right but not always."""
    folder = write_tiny_model(tmp_path, **FAMILIES[family])
    model = load(folder, threads=1)
    sequence = Recorded(model, A, random_tokens(20, 0), 70, top_logprobs=1, **options)
    run(scheduler := speculating(model, folder), sequence)
    assert sequence.outcome == solo(model, sequence)
    assert len(scheduler.rows) < 70
    assert sum(scheduler.rows) > 20 + 69, "no draft was rejected"


def test_a_draft_model_follows_a_sequence_past_its_own_context(tiny_model, tiny_folder):
    sequence = Recorded(tiny_model, A, random_tokens(400, 0), 900)
    run(speculating(tiny_model, tiny_folder), sequence)
    assert sequence.outcome == solo(tiny_model, sequence)


@pytest.mark.parametrize("has_a_draft_model", [False, True])
def test_it_backs_off_where_it_does_not_pay(tiny_model, tmp_path, has_a_draft_model):
    """By a clock that counts rows. The draft model has other weights, so it is never right."""
    draft = write_tiny_model(tmp_path, hidden_size=40) if has_a_draft_model else None
    scheduler = speculating(tiny_model, draft)
    run(scheduler, Recorded(tiny_model, A, [5], 1000, top_k=40))
    assert scheduler.pool.clock.now < 1000 * 1.03


def test_it_drafts_less_where_rows_cost_more(tiny_model):
    def rows_at(row_seconds):
        scheduler = speculating(tiny_model, row_seconds=row_seconds)
        run(scheduler, Recorded(tiny_model, A, [5], 300, logit_bias={8: 100, 9: 100}, top_k=2))
        return sum(scheduler.rows)

    assert rows_at(0.9) < rows_at(0.02)


@pytest.fixture(scope="module")
def with_and_without():
    settings = {"source": SMALL, "context": 512, "cache_mb": 64, "weights": "q8", "replay": "hold"}
    with gateway({"on": settings, "off": settings | {"speculation": False}}) as server:
        yield server


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ["ay cut"], "logprobs": True},
        {"structured_outputs": {"regex": "A party wall[a-zA-Z ,.]{90}"}},
    ],
    ids=["a stop inside a draft", "a grammar"],
)
def test_a_response_is_the_same_with_and_without(with_and_without, fields):
    def answer(model):
        messages = user(f"Repeat this exactly:\n{PASSAGE}")
        request = {"model": model, "messages": messages, "max_tokens": 40, "seed": 1, **fields}
        reply = call(with_and_without, "/v1/chat/completions", request | {"temperature": 0}).json()
        return reply["choices"], reply["usage"], reply["receipt"]["digest"]

    assert (drafted := answer("on")) == answer("off")
    assert PASSAGE[:60] in drafted[0][0]["message"]["content"]


def test_a_draft_that_cannot_serve_is_refused(tiny_folder, tmp_path):
    def refusal(source, draft):
        config = EmbeddedConfig(source=str(source), draft=str(draft))
        with pytest.raises(SetupError) as refused:
            load_model("m", config, this_host(), 0)
        return str(refused.value)

    recurrent = write_tiny_model(tmp_path, **FAMILIES["qwen3.5"])
    assert "tokenizers differ" in refusal(tiny_folder, SMALL)
    assert "m has recurrent state" in refusal(recurrent, tiny_folder)
    assert f"{recurrent} has recurrent state" in refusal(tiny_folder, recurrent)
    with pytest.raises(ValueError, match="only for speculation"):
        EmbeddedConfig(draft=SMALL, speculation=False)


def test_a_server_takes_a_draft_model(tiny_folder):
    settings = {"draft": tiny_folder, "context": 256, "replay": "hold"}
    with gateway({str(tiny_folder): settings}, "--threads", 1) as server:
        request = {"model": str(tiny_folder), "prompt": "Hi", "max_tokens": 50, "ignore_eos": True}
        assert call(server, "/v1/completions", request).json()["usage"]["completion_tokens"] == 50
