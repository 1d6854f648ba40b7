"""How far narrow weights stray from float32, here and in the peers, on the same real text."""

import argparse
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import torch
import transformers

from benchmarks.contenders import (
    AS_GGUF,
    AS_OPENVINO,
    IK,
    IK_SETTINGS,
    OPENVINO,
    OPENVINO_SETTINGS,
)
from harness.gguf import gguf_of, llamacpp_tool
from harness.installing import installed
from harness.models import SMALL, folder_of
from harness.peers import openvino_logits, openvino_model_of
from partywall.engine.checkpoint import fetch_description
from partywall.engine.families import read_model_spec
from tests.support.engine import all_logits, load

CONTEXT = 512
SCORED = slice(CONTEXT // 2, CONTEXT - 1)  # as in llama.cpp's tool


class TheirTool:
    """llama.cpp's own measure of divergence, from one file's logits."""

    def __init__(self, exact, chunks, folder):
        self._folder = folder  # ik_llama.cpp leaves a log where it runs
        text = Path(folder, "text")
        text.write_text("\n".join(topics[name] for name in ("execmodel", "import", "types")))
        base = Path(folder, "base")
        self._flags = ["--file", text, "--ctx-size", CONTEXT, "--chunks", chunks]
        self._flags += ["--kl-divergence-base", base]
        self._run("llamacpp-native", "--model", exact)
        # After eight bytes of name and three sizes.
        self.chunks = (
            np.fromfile(base, "<i4", CONTEXT * chunks, offset=20).reshape(chunks, -1).tolist()
        )

    def divergence_of(self, file, *flags, build="llamacpp-native"):
        output = self._run(build, "--model", file, "--kl-divergence", *flags)
        return float(re.search(r"Mean\s+KLD:\s+(\S+)", output)[1])

    def _run(self, build, *flags):
        command = list(map(str, [installed(build) / "bin/llama-perplexity", *self._flags, *flags]))
        return subprocess.check_output(
            command, text=True, stderr=subprocess.STDOUT, cwd=self._folder
        )


def float32_logprobs(chunks, folder, **options):
    exact = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **options
    )
    with torch.inference_mode():
        return [exact(torch.tensor([one])).logits[0, SCORED].log_softmax(-1) for one in chunks]


def mean_divergence(logits, truths):
    divergences = []
    for chunk, truth in zip(logits, truths, strict=True):
        near = torch.from_numpy(chunk[SCORED]).log_softmax(-1)
        divergences.append((truth.exp() * (truth - near)).sum(-1).mean().item())
    return np.mean(divergences)


def bits_a_weight(size, spec):
    return 8 * size / sum(math.prod(one.shape) for one in spec.tensors() if one.is_matrix)


def ours(model, chunks, truths):
    divergence = mean_divergence((all_logits(model, tokens) for tokens in chunks), truths)
    return divergence, bits_a_weight(model.backend._model.packed().size, model.spec)


def bits_in(file):
    matrices = [tensor for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) > 1]
    return 8 * sum(one.n_bytes for one in matrices) / sum(one.n_elements for one in matrices)


def print_row(name, own, tool, file):
    cells = "{:.6f} | {:.2f} | {:.6f} | {:.2f}".format(
        *own, tool.divergence_of(file), bits_in(file)
    )
    print(f"| {name} | {cells} |", flush=True)


def ik_rows(model, modes, tool):
    for kind in dict.fromkeys(AS_GGUF[mode] for mode in modes):
        file = gguf_of(model, kind)
        for flags in IK_SETTINGS:
            divergence = tool.divergence_of(file, "--flash-attn", "on", *flags, build="ik-llamacpp")
            yield f"{IK}, {kind} {' '.join(flags)}", divergence, bits_in(file)


def openvino_rows(model, modes, chunks, truths):
    spec = read_model_spec(folder_of(model))
    for width in dict.fromkeys(AS_OPENVINO[mode] for mode in modes):
        size = (openvino_model_of(model, width) / "openvino_model.bin").stat().st_size
        for settings in OPENVINO_SETTINGS:
            divergence = mean_divergence(openvino_logits(model, width, chunks, **settings), truths)
            name = f"{OPENVINO}, {width} {json.dumps(settings)}"
            yield name, divergence, bits_a_weight(size, spec)


def print_peers(args, tool, truths):
    rows = {
        IK: ik_rows(args.model, args.weights, tool),
        OPENVINO: openvino_rows(args.model, args.weights, tool.chunks, truths),
    }
    for peer in args.peers:
        for row in rows[peer]:
            print("| {} | {:.6f} | {:.2f} | | |".format(*row), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--chunks", type=int, default=8, help=f"of {CONTEXT} tokens")
    parser.add_argument("--weights", nargs="*", default=["q8", "w8a8", "w8a8-reduced", "q4"])
    parser.add_argument("--files", nargs="*", default=["q8_0", "q4_0", "q4_k_m"])
    parser.add_argument("--peers", nargs="*", choices=[IK, OPENVINO], default=[IK, OPENVINO])
    args = parser.parse_args()
    print("| | Mean KL divergence | Bits a weight | llama.cpp's | Its bits |")
    with tempfile.TemporaryDirectory() as scratch:
        if args.weights:
            tool = TheirTool(gguf_of(args.model, "f32"), args.chunks, scratch)
            truths = float32_logprobs(tool.chunks, folder := folder_of(args.model))
            for weights in args.weights:
                own = ours(load(folder, weights=weights), tool.chunks, truths)
                print_row(weights, own, tool, gguf_of(args.model, AS_GGUF[weights]))
            print_peers(args, tool, truths)
        # A file is measured against its own weights, dequantised.
        for file in (gguf_of(args.model, kind) for kind in args.files):
            widened = Path(scratch, "widened.gguf")
            llamacpp_tool("llama-quantize", "--allow-requantize", file, widened, "f32")
            tool = TheirTool(widened, args.chunks, scratch)
            truths = float32_logprobs(tool.chunks, scratch, gguf_file=widened.name)
            own = ours(load(fetch_description(str(file), None)), tool.chunks, truths)
            print_row(file.name, own, tool, file)


if __name__ == "__main__":
    main()
