"""The base of families in which some layers may attend only within a sliding window."""

from typing import Literal, Self

from pydantic import Field, model_validator

from partywall.engine.families.decoder import DecoderFamily

_LONGEST_WINDOW = 2**30


class WindowedFamily(DecoderFamily):
    """`layer_types` says which layers slide. Without it, each family has its own rule."""

    sliding_window: int | None = Field(4096, gt=1)
    layer_types: list[Literal["full_attention", "attention", "sliding_attention"]] | None = None

    def slides_by_default(self, index: int) -> bool:
        return True

    def slides(self, index: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(index)
        return self.layer_types[index] == "sliding_attention"

    def window(self, index: int) -> int | None:
        """One that holds the whole context hides nothing, and would only cost side pages."""
        window = self.sliding_window
        if not window or window >= self.context or not self.slides(index):
            return None
        if window > _LONGEST_WINDOW:
            raise ValueError(f"sliding_window must be at most {_LONGEST_WINDOW}")
        return window

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        self.check_one_for_each_layer("layer_types")
        return self
