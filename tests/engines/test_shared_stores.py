"""A grammar that one salt has had compiled must be compiled afresh for another."""

import re
import secrets

import pytest

from tests.support.clients import call, user

pytestmark = pytest.mark.engines


def is_compiled_afresh(engine, salt, schema):
    """That is, at all, and by a compiler that has nothing cached: not even single rules."""
    before = len(engine.output())
    form = {"type": "json_schema", "json_schema": {"name": "form", "schema": schema}}
    body = {"messages": user("Hi"), "max_tokens": 1, "response_format": form, "cache_salt": salt}
    assert call(engine, "/v1/chat/completions", body).status_code == 200
    return re.findall(r"compiling, with (\d+) bytes", engine.output()[before:]) == ["0"]


def what_others_find(engine):
    """After one salt's schema: for that salt again, for another, and for a similar schema."""
    ours, theirs, a_thirds, field = (secrets.token_hex(8) for _ in range(4))
    schema = {"type": "object", "properties": {field: {"type": "string"}}}
    is_compiled_afresh(engine, ours, schema)
    asked = [(ours, schema), (theirs, schema), (a_thirds, schema | {"required": [field]})]
    return ["nothing" if is_compiled_afresh(engine, *one) else "cached" for one in asked]


@pytest.mark.long
def test_without_the_guard_grammars_are_shared(plain):
    assert what_others_find(plain) == ["cached", "cached", "cached"]


def test_with_the_guard_a_grammar_is_cached_only_for_its_salt(guarded):
    assert what_others_find(guarded) == ["cached", "nothing", "nothing"]
    assert call(guarded, "/v1/guard").json()["shared"] == []
