"""What a request may ask of an encoder, in place of sampling."""

from typing import Literal

from partywall.values import immutable

Task = Literal["generate", "embed", "rank"]


@immutable
class PoolingParams:
    task: Literal["embed", "rank"]
