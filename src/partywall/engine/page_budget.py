"""Where recurrent state is checkpointed, and from that, how many pages a sequence may need.

A cache hit on a recurrent model must end at a checkpoint, which is as large as a thousand tokens'
keys and values. So there are few, placed by the tenant's own tokens and never by the load.
"""

from partywall.isolation.layout import PAGE_TOKENS, PageLayout, pages_for

LONGEST_CHUNK = 288  # of one sequence, in a step
CHECKPOINT_INTERVAL = 1024
# The opening of the assistant's turn, which a template may spell differently once it is history.
_OPENING_TOKENS = 8
# The last full state, those before and after a step, and the four checkpoints that it may pass.
_MOST_STATES_HELD = 7
_STATES_RESERVED_FOR_AN_INTERVAL = 2


def checkpoints_for(prompt_length: int, matched: int) -> set[int]:
    """For the same prompt again, the next turn, and another prompt that shares this one's start.

    `matched` is where it parts from the cached tokens. A lease also keeps the end of its reply.
    """
    positions = [prompt_length - 1, prompt_length - _OPENING_TOKENS, matched]
    positions += range(CHECKPOINT_INTERVAL, prompt_length, CHECKPOINT_INTERVAL)
    return {position // PAGE_TOKENS * PAGE_TOKENS for position in positions}


def most_side_pages(layout: PageLayout, tokens: int) -> int:
    """That a sequence of this length holds at once."""
    in_a_window = pages_for(layout.lookback + LONGEST_CHUNK) + 1
    places = _MOST_STATES_HELD if layout.recurrent else in_a_window
    return layout.side_pages * min(places, pages_for(tokens))


def most_pages(layout: PageLayout, tokens: int) -> int:
    return pages_for(tokens) + most_side_pages(layout, tokens)


def pages_for_a_reserved_page(layout: PageLayout) -> int:
    """A reserve is given in tokens, and takes in their share of side pages."""
    if not layout.recurrent:
        return 1 + layout.side_pages
    for_an_interval = _STATES_RESERVED_FOR_AN_INTERVAL * layout.side_pages
    return 1 + -(-for_an_interval // pages_for(CHECKPOINT_INTERVAL))
