"""What does not fit says what would, and what is offered does fit."""

import re

import pytest

from partywall.engine.page_budget import most_pages, pages_for_a_reserved_page
from partywall.errors import SetupError
from partywall.isolation.layout import PageLayout
from partywall.runtimes.embedded.sizing import MB, cache_bytes, plan_pool

LAYOUTS = [PageLayout(2**15), PageLayout(2**15, 5, 511), PageLayout(2**15, 100, 1, recurrent=True)]


def plan(layout, context=None, cache=64 * MB, reserved=0):
    sizes = {"model_context": 2**20, "shared_pages": 3, "reserved_pages": reserved}
    return plan_pool("m", cache=cache, layout=layout, context=context, **sizes)


def remedy(attempt, pattern):
    with pytest.raises(SetupError) as refusal:
        attempt()
    return int(re.search(pattern, str(refusal.value))[1])


def test_a_cache_that_is_too_large_names_the_largest():
    sizes = 1000 * MB, 2000 * MB, {"w8a8": 500 * MB}
    most = remedy(lambda: cache_bytes("m", 900, *sizes), r"--cache-mb (\d+) or less")
    assert cache_bytes("m", most, *sizes) == 800 * MB


@pytest.mark.parametrize(("available", "mode", "cache"), [(2000, "w8a8", 300), (1500, "q4", 400)])
def test_weights_that_are_too_large_name_the_widest_mode_that_fits(available, mode, cache):
    narrower = {"w8a8": 1500 * MB, "q4": 900 * MB}
    sizes = available * MB, narrower
    most = remedy(lambda: cache_bytes("m", None, 3000 * MB, *sizes), rf"{mode} .* (\d+) MB")
    assert cache_bytes("m", most, narrower[mode], *sizes) == cache * MB


def test_a_model_that_is_too_large_names_a_size():
    sizes = 12000 * MB, 2000 * MB, {"q4": 3600 * MB}
    count = remedy(lambda: cache_bytes("m", None, *sizes), r"under (\d+) million") * 10**6
    assert cache_bytes("m", None, count * 5 // 8, 2000 * MB, {}) > 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_context_that_is_too_long_names_the_longest(layout):
    longest = remedy(lambda: plan(layout, 2**20), r"lower --context to (\d+)")
    assert plan(layout).context == plan(layout, longest).context == longest
    assert most_pages(layout, longest) <= 1024 - 3 < most_pages(layout, longest + 1)
    enough = remedy(lambda: plan(layout, 2**20), r"it takes (\d+) MB")
    assert plan(layout, 2**20, enough * MB).context == 2**20


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_that_can_be_reserved_leaves_a_context(layout):
    most = plan(layout, 1000).reservable_pages
    assert most * pages_for_a_reserved_page(layout) + most_pages(layout, 1000) + 3 <= 1024
    assert plan(layout, 1000, reserved=most).context == 1000
    with pytest.raises(SetupError, match="reserves"):
        plan(layout, 1000, reserved=most + 1)
