"""Makes receipts. One must name everything that shaped its reply, beside the request."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from blake3 import blake3

from partywall.engine.arithmetic import arithmetic_version
from partywall.engine.chat_template import ChatTemplate
from partywall.engine.checkpoint import gguf_origin
from partywall.engine.hashes import hash_of_files, hash_of_weights
from partywall.engine.spec import ModelSpec
from partywall.engine.structured_output import grammar_version
from partywall.files import typed_path
from partywall.json_values import Json
from partywall.runtimes.chat.json_rules import order_is_open
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.job import Chat, Generation, Prompt
from partywall.weights_modes import WeightsMode

# Under the first, a template saw no earlier reasoning, and `system` in place of `developer`.
FIRST_FORMAT = 1
# Up to the second, arguments came in their schema's order, a bare call came alone, and no stop
# string matched a special token.
SECOND_FORMAT = 2
# Up to the third, a checkpoint was read as `PromptEncoder.as_at_first` reads it: one template, two
# styles of call and one of thought.
THIRD_FORMAT = 3
RECEIPT_FORMAT = 4


def describe_model(
    source: str,
    folder: Path,
    spec: ModelSpec,
    encoder: PromptEncoder,
    weights: WeightsMode,
    weights_hash: str | None,
) -> dict[str, Any]:
    tokenizer = encoder.tokenizer
    # These come from several files, which also hold much that does not matter.
    settings = json.dumps([tokenizer.special_names, sorted(tokenizer.end_tokens)], sort_keys=True)
    return {
        "format": FIRST_FORMAT,
        "arithmetic": arithmetic_version(spec, weights),
        **_whereabouts(source, folder),
        "weights": weights,
        "hashes": {
            "weights": weights_hash or hash_of_weights(folder),
            "tokenizer": hash_of_files([folder / "tokenizer.json"], settings),
            "template": _hash_of(encoder.template),
            **({"tool_template": _hash_of(encoder.tool_template)} if encoder.tool_template else {}),
        },
    }


def _whereabouts(source: str, folder: Path) -> Json:
    if origin := gguf_origin(folder):
        return {"source": origin.source, "revision": origin.revision}
    if typed_path(source).is_dir():
        return {"source": str(folder.absolute()), "revision": None}
    return {"source": source, "revision": folder.name}  # the hub's cache names it by its commit


def hashes_used(hashes: Json, encoder: PromptEncoder, generation: Generation) -> Json:
    """A receipt names one template: the one that its request went through."""
    used = {name: value for name, value in hashes.items() if name != "tool_template"}
    template = encoder.tool_template if generation.output_format.tools else None
    return used | {"template": _hash_of(template or encoder.template)}


def _hash_of(template: ChatTemplate | None) -> str:
    return hash_of_files([], template.source if template else "")


def make_receipt(
    model: dict[str, Any],
    generation: Generation,
    outputs: list[list[int]],
    digests: Sequence[bytes],
) -> dict[str, Any]:
    constrained = bool(generation.output_format)
    return {
        **model,
        **({"grammar": grammar_version()} if constrained else {}),
        "seed": generation.seed,
        "date": generation.today.isoformat(),
        "output_token_ids": outputs,
        "digest": blake3(b"".join(digests)).hexdigest(),
    }


def how_it_was_read(
    generation: Generation, encoder: PromptEncoder, looseness: int, *, is_as_at_first: bool
) -> Json:
    """The format is the earliest that will do, so earlier releases verify all that they can."""
    sampling = generation.sampling
    facts = {"defaults": sampling.taken_from(encoder.defaults), "looseness": looseness}
    facts = {name: value for name, value in facts.items() if value}
    if not is_as_at_first or encoder.tokenizer.has_added_spaces:
        return facts | {"format": RECEIPT_FORMAT}
    chats = [prompt for prompt in generation.prompts if isinstance(prompt, Chat)]
    stops = encoder.tokenizer.special_tokens_in(sampling.stop)
    wanted = generation.output_format
    has_open_order = any(order_is_open(tool.parameters) for tool in wanted.tools)
    has_bare_calls = (
        wanted.tools and wanted.parallel and encoder.format_for(chats[0]).style.calls.is_bare
    )
    if facts or stops or has_open_order or has_bare_calls:
        return facts | {"format": THIRD_FORMAT}
    for chat in chats:
        has_reasoning = any("reasoning_content" in message for message in chat.messages)
        if has_reasoning or (encoder.format_for(chat).knows_developer and chat.has_developer):
            return {"format": SECOND_FORMAT}
    return {"format": FIRST_FORMAT}


def as_first_format_read(generation: Generation) -> Generation:
    def as_read(prompt: Prompt) -> Prompt:
        if not isinstance(prompt, Chat):
            return prompt
        messages = [
            {name: value for name, value in message.items() if not name.startswith("reasoning")}
            for message in prompt.template_messages()
        ]
        return replace(prompt, messages=messages)

    return replace(generation, prompts=list(map(as_read, generation.prompts)))
