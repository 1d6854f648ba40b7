"""What a fault needs of a model. In a model without it, the fault would do nothing, or crash."""

from collections.abc import Callable
from typing import NamedTuple

from partywall.engine.layers import MixtureOfExperts
from partywall.engine.spec import ModelSpec


class Need(NamedTuple):
    wording: str  # follows "a model"
    is_met_by: Callable[[ModelSpec], bool]


EXPERTS = Need(
    "with a mixture of experts",
    lambda spec: any(isinstance(layer, MixtureOfExperts) for layer in spec.layers),
)
RECURRENT_STATE = Need("with recurrent state", lambda spec: spec.layout.recurrent)
FULL_ATTENTION = Need(
    "with a layer of full attention",
    lambda spec: any(layer.f16_per_token for layer in spec.layers),
)
NO_SIDE_PAGES = Need(
    "with no sliding window and no recurrent state", lambda spec: not spec.layout.side_pages
)
