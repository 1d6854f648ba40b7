"""Reads an embedded encoder's receipt, and computes its results again with no server."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from partywall.config import EmbeddedConfig
from partywall.engine.arithmetic import WeightsMode
from partywall.errors import SetupError
from partywall.json_values import Json
from partywall.runtimes.embedded.encoder_loading import LoadedEncoder
from partywall.runtimes.embedded.encoder_steps import (
    count_input_tokens,
    encoder_deltas,
    encoder_inputs,
)
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Generation


class EncoderReceipt(BaseModel):
    format: Literal[1]
    arithmetic: int
    source: Annotated[str, Field(min_length=1, pattern=r"^[^\x00-\x1f]*$")]
    revision: Annotated[str, Field(pattern=r"^\w+$")] | None
    weights: WeightsMode
    hashes: dict[str, str]
    context: Annotated[int, Field(ge=2)]
    digest: str

    @classmethod
    def read(cls, stated: Json) -> "EncoderReceipt":
        try:
            return cls.model_validate(stated)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = f"the receipt's {problem['loc'][0]} is unusable: {problem['msg']}"
            raise SetupError(reason) from error

    def config(self, source: str | None) -> EmbeddedConfig:
        """Of its model, or of a copy at `source`."""
        return EmbeddedConfig(
            source=source or self.source,
            revision=None if source else self.revision,
            weights=self.weights,
            context=self.context,
        )

    def recompute(self, loaded: LoadedEncoder, generation: Generation) -> tuple[list[Delta], Usage]:
        """Raises SetupError if that is not its model, and RequestError if the model refuses."""
        found = loaded.provenance
        for name, ours in found["hashes"].items():
            if self.hashes.get(name) != ours:
                raise SetupError(f"the receipt does not name the {name} of {found['source']}")
        if self.arithmetic != (ours := found["arithmetic"]):
            cure = "use a Partywall that has it"
            raise SetupError(f"the receipt's arithmetic is not version {ours}; {cure}")
        params = generation.pooling
        assert params is not None
        inputs = encoder_inputs(loaded, generation)
        rows = [loaded.model.run([one], pooling=params.mode)[0] for one in inputs]
        return encoder_deltas(loaded, params, rows), Usage(count_input_tokens(inputs))
