import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from partywall.audit.calls import Reply
from partywall.audit.canaries import WORDS, Canaries
from partywall.audit.reply_fields import absorb

FIELDS = "id choices message delta content text logprobs top_logprobs token logprob usage error"
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(FIELDS.split()), inner, max_size=4)
    ),
)


@pytest.fixture
def canaries():
    return Canaries(random.Random(0))


def test_a_run_of_words_has_sixty_bits():
    assert len(set(WORDS)) == len(WORDS) == 2**10


@pytest.mark.parametrize(
    "disguise",
    [" ".join, lambda w: ", ".join(w).upper(), lambda w: json.dumps("\n".join(w)), "%20".join],
)
def test_any_six_words_of_a_prompt_are_recognised(canaries, disguise):
    words = canaries.private("A", 100).split()[40:46]
    assert canaries.foreign("B", f"Sure! {disguise(words)}") == " ".join(words)
    assert canaries.foreign("A", disguise(words)) is None
    assert canaries.foreign("B", disguise(words[:5])) is None


def test_a_code_is_recognised_inside_a_word(canaries):
    code = canaries.code("A")
    assert canaries.foreign("B", f"zq{code}abc") == code


def test_common_words_belong_to_nobody(canaries):
    canaries.private("A", 10_000)
    assert canaries.foreign("B", canaries.common(10_000)) is None


@given(st.lists(ANY_JSON, max_size=2), ANY_JSON)
def test_any_json_can_be_read(choices, usage):
    absorb(reply := Reply(200), {"choices": choices, "usage": usage})
    assert reply.choices == len(choices)
