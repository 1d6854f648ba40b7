"""From a model's `draft` setting to a draft model. Whatever would refuse it comes first."""

from dataclasses import dataclass
from pathlib import Path

from partywall.engine import _native
from partywall.engine.checkpoint import fetch_description, fetch_weights
from partywall.engine.cpu_backend import CpuBackend
from partywall.engine.families import read_model_spec
from partywall.engine.model_runner import ModelRunner
from partywall.engine.packing import for_mode, weight_bytes
from partywall.engine.spec import ModelSpec
from partywall.engine.speculation.draft_model import DRAFT_PAGES, DraftModel, as_a_draft
from partywall.engine.tokenizer import read_without_cache
from partywall.engine.weight_loader import with_stored_head
from partywall.errors import SetupError


@dataclass(frozen=True)
class DraftPlan:
    """Its weights are always in 8 bits, which can change only how often it is right."""

    source: str
    folder: Path
    spec: ModelSpec

    @property
    def memory(self) -> int:
        return weight_bytes(self.spec, "w8a8") + DRAFT_PAGES * 2 * self.spec.layout.f16_per_page

    def load(self, kernels: _native.Kernels, threads: int) -> DraftModel:
        fetch_weights(self.source, self.folder)
        spec = with_stored_head(self.folder, self.spec)
        backend = CpuBackend(self.folder, spec, kernels, threads, "w8a8", keeps_packed=True)
        return DraftModel(ModelRunner(spec, backend), kernels)


def plan_draft(name: str, target: ModelSpec, target_folder: Path, source: str) -> DraftPlan:
    folder = fetch_description(source, None)
    spec = for_mode(as_a_draft(read_model_spec(folder)), "w8a8")
    for model, layout in ((name, target.layout), (source, spec.layout)):
        if layout.recurrent:
            raise SetupError(
                f"{model} has recurrent state, which cannot be rolled back; remove draft"
            )
    if _vocabulary_in(folder) != _vocabulary_in(target_folder):
        raise SetupError(f"{source} cannot be the draft of {name}: their tokenizers differ")
    return DraftPlan(source, folder, spec)


def _vocabulary_in(folder: Path) -> dict[str, int]:
    vocabulary: dict[str, int] = read_without_cache(folder / "tokenizer.json").get_vocab(False)
    return vocabulary
