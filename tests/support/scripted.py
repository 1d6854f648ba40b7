"""Real models' chat templates on tiny weights, and replies that such weights would never write."""

from contextlib import contextmanager

from harness.peers import installed
from partywall.engine.tokenizer import Tokenizer
from tests.support.clients import sdk, user
from tests.support.inside import served_in_process
from tests.support.tiny import write_tiny_model

GLM = "GLM-4.7-Flash"
QWEN3 = "Qwen-Qwen3-0.6B"


def template_file(name):
    """llama.cpp's source has copies."""
    return installed("llamacpp-source") / f"models/templates/{name}.jinja"


@contextmanager
def saying(text, template, folder, **fields):
    """No weights that can be had here write these formats, so the logits are nudged to."""
    weights = write_tiny_model(folder / "model", template=template)
    with served_in_process(weights, folder, replay="hold") as server:
        request = {"model": server.model, "messages": user("Hi"), "max_tokens": 1, **fields}
        start = sdk(server).chat.completions.create(**request).usage.prompt_tokens
        script = Tokenizer(weights).encode(f"{text}<|im_end|>", add_special_tokens=False)
        step = server.backend.run

        def nudged(memory, batch):
            ends = [
                (work.window.start + len(work.window.tokens), work.logit_rows) for work in batch
            ]
            positions = [end - back for end, rows in ends for back in reversed(range(rows))]
            for row, position in zip(logits := step(memory, batch), positions, strict=True):
                row[script[min(position - start, len(script) - 1)]] += 100
            return logits

        server.backend.run = nudged
        yield server
