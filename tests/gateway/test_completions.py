"""Text completions through the real SDK, on real weights."""

import pytest

from harness.models import folder_of
from partywall.engine.tokenizer import Tokenizer
from tests.support.clients import sdk

PROMPT = "The capital of France is"


@pytest.fixture
def complete(server):
    def complete(prompt=PROMPT, **fields):
        fields = {"temperature": 0, "max_tokens": 6, **fields}
        return sdk(server).completions.create(model=server.model, prompt=prompt, **fields)

    return complete


def test_text_and_token_ids_are_the_same_prompt(complete):
    tokens = Tokenizer(folder_of()).encode(PROMPT, add_special_tokens=True)
    assert complete().choices[0].text.startswith(" Paris")
    assert complete(tokens, logprobs=2).choices == complete(logprobs=2).choices


def test_several_prompts_with_several_choices(complete):
    reply = complete([PROMPT, "1, 2, 3,"], n=2)
    one, two = (complete(prompt).choices[0].text for prompt in (PROMPT, "1, 2, 3,"))
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate([one, one, two, two]))


def test_a_stream_joins_to_the_whole(complete):
    prompt = "In Japanese, 'good morning' is written おは"
    pieces = [chunk.choices[0].text for chunk in complete(prompt, stream=True)]
    assert "".join(pieces) == complete(prompt).choices[0].text


def test_echo_scores_a_prompt_as_generation_did(complete):
    made = complete(logprobs=1).choices[0]
    echoed = complete(PROMPT + made.text, max_tokens=0, echo=True, logprobs=1).choices[0]
    scores = echoed.logprobs
    assert echoed.text == "".join(scores.tokens) == PROMPT + made.text
    assert scores.token_logprobs[0] is None
    assert scores.token_logprobs[-6:] == made.logprobs.token_logprobs
    assert scores.text_offset[-6] == len(PROMPT)


def test_one_token_is_a_prompt(complete):
    assert complete([504]).usage.prompt_tokens == 1
