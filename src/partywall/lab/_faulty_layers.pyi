"""The extension that is built from native/. An install without the engine lacks it."""

from partywall.engine._native import Kernels, Model
from partywall.engine.packing import Packings
from partywall.engine.spec import ModelSpec

def misrouting_model(spec: ModelSpec, kernels: Kernels, packings: Packings, /) -> Model:
    """With no weights yet. Its mixtures give some rows the output of another sequence's slot."""
