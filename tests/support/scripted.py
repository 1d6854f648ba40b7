"""Real models' chat templates on tiny weights, and replies that such weights would never write."""

import json
import re
from contextlib import contextmanager
from functools import cache

import tokenizers

from harness.installing import installed
from partywall.engine.tokenizer import Tokenizer
from tests.support.clients import sdk, user
from tests.support.inside import served_in_process
from tests.support.tiny import VOCABULARY, write_tiny_model

GLM = "GLM-4.7-Flash"
QWEN3 = "Qwen-Qwen3-0.6B"
THOUGHT = "I need the time."
BOTH_CITIES = [("get_time", {"city": "Oslo"}), ("get_time", {"city": "Lima"})]

_END = "<|im_end|>"


def template_file(name):
    """llama.cpp's source has copies."""
    return installed("llamacpp-source") / f"models/templates/{name}.jinja"


def write_model_with(folder, template, specials=(), ordinary=()):
    """A tiny one, with tokens added for these texts."""
    size = VOCABULARY + len(specials) + len(ordinary)
    write_tiny_model(folder, template=template, vocab_size=size)
    tokenizer = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(specials))
    tokenizer.add_tokens(list(ordinary))
    tokenizer.save(path)
    return folder


def _nudge(backend, script_for):
    """`script_for(window)` gives where the reply starts, and its tokens."""
    step = backend.run

    def nudged(memory, batch):
        wanted = []
        for work in (work for work in batch if work.logit_rows):
            start, script = script_for(work.window)
            end = work.window.start + len(work.window.tokens)
            places = (end - back - start for back in reversed(range(work.logit_rows)))
            wanted += [script[min(place, len(script) - 1)] for place in places]
        for row, token in zip(logits := step(memory, batch), wanted, strict=True):
            row[token] += 100
        return logits

    backend.run = nudged


@contextmanager
def saying(text, template, folder, specials=(), **fields):
    """No weights that can be had here write these formats, so the logits are nudged to."""
    weights = write_model_with(folder / "model", template, specials)
    with served_in_process(weights, folder, replay="hold") as server:
        request = {"model": server.model, "messages": user("Hi"), "max_tokens": 1, **fields}
        start = sdk(server).chat.completions.create(**request).usage.prompt_tokens
        script = Tokenizer(weights).encode(text + _END, add_special_tokens=False)
        _nudge(server.backend, lambda window: (start, script))
        yield server


@contextmanager
def using_tools(folder, calls=BOTH_CITIES, context=8192, **options):
    """A model with Qwen3's template. It makes the `calls`, and then says what they returned.

    `.prompts` has all that it was shown. The `options` are for `served_in_process`.
    """
    template = template_file(QWEN3).read_text()
    weights = write_tiny_model(folder / "model", template=template, max_position_embeddings=context)
    tokenizer = Tokenizer(weights)
    with served_in_process(weights, folder, replay=0, context=context, **options) as server:
        server.prompts = []

        @cache
        def script_of(sequence):
            prompt = b"".join(map(tokenizer.spelling_of, sequence.tokens)).decode()
            server.prompts.append(prompt)
            reply = _as_qwen_would(prompt, calls) + _END
            return sequence.prompt_length, tokenizer.encode(reply, add_special_tokens=False)

        def script_for(window):
            running = (sequence for sequence, _ in server.scheduler.batch.running())
            # Drafts may follow its tokens.
            own = (s for s in running if s.tokens == window.context[: len(s.tokens)])
            return script_of(max(own, key=lambda sequence: len(sequence.tokens)))

        _nudge(server.backend, script_for)
        yield server


def _as_qwen_would(prompt, calls):
    thought = "" if prompt.endswith("</think>\n\n") else f"<think>\n{THOUGHT}\n</think>\n\n"
    results = re.findall(r"(?s)<tool_response>\n(.*?)\n</tool_response>", prompt)
    if results or "<tools>" not in prompt:
        return f"{thought}It is {' and '.join(results) or 'late'}."
    written = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return thought + "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in written)
