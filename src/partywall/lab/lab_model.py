"""Finds the checkpoint that a fault is planted in, before any weights are fetched for nothing."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from partywall.engine.checkpoint import fetch_description, fetch_weights
from partywall.engine.families import read_model_spec
from partywall.errors import SetupError, first_line
from partywall.lab import LAB_MODEL
from partywall.lab.fault import Fault
from partywall.lab.graft import write_graft
from partywall.lab.model_needs import EXPERTS, RECURRENT_STATE

GRAFT_NOTICE = (
    "The model has no such layer, so a copy with experts and delta nets grafted on is served."
)


def is_grafted(fault: Fault, model: str) -> bool:
    return model == LAB_MODEL and fault.need in (EXPERTS, RECURRENT_STATE)


def misfit(fault: Fault, model: str) -> str | None:
    """Why the fault cannot be planted in this model, if it cannot."""
    if fault.need is None or is_grafted(fault, model):
        return None
    if fault.need.is_met_by(read_model_spec(fetch_description(model, None))):
        return None
    return f"the fault {fault.name} needs a model {fault.need.wording}, and {model} is not one"


def require_a_fit(fault: Fault, model: str) -> None:
    if problem := misfit(fault, model):
        raise SetupError(f"{problem}; leave out --model, and the lab brings its own")


@contextmanager
def source_for(fault: Fault, model: str) -> Iterator[str]:
    """A hub id or a folder."""
    require_a_fit(fault, model)
    if not is_grafted(fault, model):
        yield model
        return
    fetch_weights(model, llama := fetch_description(model, None))
    with tempfile.TemporaryDirectory() as folder:
        try:
            write_graft(llama, Path(folder))
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot write a model to {folder}: {first_line(error)}") from error
        yield folder
