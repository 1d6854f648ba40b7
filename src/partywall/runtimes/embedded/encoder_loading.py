"""From an encoder's settings to one that is ready to run, with all that its receipts must name."""

from dataclasses import dataclass
from pathlib import Path

from partywall.config import EmbeddedConfig
from partywall.engine.checkpoint import fetch_description, fetch_weights
from partywall.engine.hashes import hash_of_files, hash_of_weights
from partywall.engine.pooling.encoder_model import EncoderModel, encoder_arithmetic, encoder_bytes
from partywall.engine.pooling.encoder_spec import EncoderSpec, read_encoder_spec
from partywall.engine.pooling.encoder_tokenizer import EncoderTokenizer
from partywall.errors import SetupError, first_line
from partywall.files import typed_path
from partywall.json_values import Json
from partywall.runtimes.embedded.loading import Host
from partywall.runtimes.embedded.provenance import FIRST_FORMAT
from partywall.runtimes.embedded.sizing import MB
from partywall.weights_modes import WeightsMode

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


@dataclass(frozen=True)
class LoadedEncoder:
    spec: EncoderSpec
    tokenizer: EncoderTokenizer
    model: EncoderModel
    context: int
    provenance: Json
    memory: int  # bytes


def load_encoder(
    name: str, config: EmbeddedConfig, host: Host, folder: Path | None = None
) -> LoadedEncoder | None:
    """None if the model is not an encoder. `folder` has its description, if that is fetched."""
    kernels = host.require_kernels()
    source = config.source or name
    folder = folder or fetch_description(source, config.revision)
    if (spec := read_encoder_spec(folder)) is None:
        return None
    if (context := config.context or spec.context) > spec.context:
        raise SetupError(f"a context of {context} is more than {name} has: {spec.context} tokens")
    if config.shared_prompts:
        raise SetupError(f"{name} is an encoder, which has no cache; remove shared_prompts")
    if config.draft:
        raise SetupError(f"{name} is an encoder, which decodes nothing; remove draft")
    if config.weights not in ("bf16", "q8"):
        raise SetupError(f"{name} is an encoder, whose weights can be only bf16 or q8")
    tokenizer = EncoderTokenizer(folder, spec)
    if (memory := encoder_bytes(spec, config.weights)) > host.memory:
        available = f"{max(0, host.memory) // MB} MB is available"
        raise SetupError(f"not enough memory for {name}: it needs {memory // MB} MB; {available}")

    fetch_weights(source, folder)
    try:
        model = EncoderModel(folder, spec, kernels, host.threads, config.weights)
    except (MemoryError, OSError) as error:
        raise SetupError(f"not enough memory for {name}: {first_line(error)}") from error
    except RuntimeError as error:
        raise SetupError(f"cannot start {host.threads} threads: {first_line(error)}") from error
    provenance = _describe(source, folder, spec, config.weights) | {"context": context}
    return LoadedEncoder(spec, tokenizer, model, context, provenance, memory)


def _describe(source: str, folder: Path, spec: EncoderSpec, weights: WeightsMode) -> Json:
    from_hub = not typed_path(source).is_dir()
    tokenizer_files = [folder / name for name in _TOKENIZER_FILES if (folder / name).exists()]
    return {
        "format": FIRST_FORMAT,
        "task": spec.task,
        "arithmetic": encoder_arithmetic(spec, weights),
        "source": source if from_hub else str(folder.absolute()),
        "revision": folder.name if from_hub else None,
        "weights": weights,
        "hashes": {
            "weights": hash_of_weights(folder),
            "tokenizer": hash_of_files(tokenizer_files, repr((spec.lower_case, spec.prompt))),
            "pooling": hash_of_files([], repr((spec.pooling, spec.normalizes))),
        },
    }
