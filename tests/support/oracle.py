"""transformers, as the judge of what a checkpoint means."""

import copy
import json

import numpy as np
import torch
import transformers

from tests.support.tiny import CONFIG, random_values

# Norms whose weights are stored less one.
_LESS_ONE = ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")


def oracle(folder, tokens, dtype=torch.float32):
    """Every position's logits."""
    # The grouped products that it prefers take only round sizes.
    model, report = _kind_of(folder).from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], "transformers would make these up"
    with torch.inference_mode():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float()


def _kind_of(folder):
    if "text_config" in json.loads((folder / "config.json").read_text()):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def written_by_transformers(folder, settings, **saving):
    """With no help from our families. Every norm, bias and scalar is random, so each counts."""
    stated = settings if "text_config" in settings else CONFIG | settings
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(stated))
    config = transformers.AutoConfig.for_model(**copy.deepcopy(stated))
    model = _kind_of(folder).from_config(config, dtype=torch.bfloat16)
    random = np.random.default_rng(0)
    for name, tensor in model.state_dict().items():
        owner = model.get_submodule(name.rpartition(".")[0])
        values = random_values(random, name, tensor.shape)
        if name.endswith("k_norm.weight") and config.model_type.startswith("gemma4"):
            values *= 1.5 / np.sqrt(values.size)  # it has no other scale for its scores
        tensor.copy_(torch.tensor(values - (type(owner).__name__ in _LESS_ONE)))
    model.save_pretrained(folder, **saving)
    return folder
