"""Which pages a sequence needs.

Each run of 16 tokens has a page, for the state that lasts. State that only the next few tokens
read is in *side pages*: a sliding window's keys and values, or a recurrent state as of the run's
last written token. All are of one size and one pool, and are owned, bounded and wiped alike.
"""

from dataclasses import dataclass

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True, slots=True)
class PageLayout:
    f16_per_page: int
    side_pages: int = 0  # beside each page that has any
    lookback: int = 0  # the earlier tokens whose side pages the next token reads
    recurrent: bool = False  # if so, a step need write only those beside its last page

    def looked_back_on(self, position: int) -> range:
        """The places in a sequence's list of pages whose side pages it needs to go on from here."""
        return range(max(0, position - self.lookback) // PAGE_TOKENS, pages_for(position))
