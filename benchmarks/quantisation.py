"""How far narrow weights stray from float32, here and in llama.cpp, on the same real text."""

import argparse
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

from benchmarks.contenders import AS_GGUF
from harness.gguf import gguf_of, llamacpp_tool
from harness.installing import installed
from harness.models import SMALL, folder_of
from partywall.engine.checkpoint import fetch_description
from tests.support.engine import all_logits, load

CONTEXT = 512
SCORED = slice(CONTEXT // 2, CONTEXT - 1)  # as in llama.cpp's tool


class TheirTool:
    """llama.cpp's own measure of divergence, from one file's logits."""

    def __init__(self, exact, chunks, folder):
        text = Path(folder, "text")
        text.write_text("\n".join(topics[name] for name in ("execmodel", "import", "types")))
        base = Path(folder, "base")
        self._command = [installed("llamacpp-native") / "bin/llama-perplexity", "--file", text]
        self._command += ["--ctx-size", CONTEXT, "--chunks", chunks, "--kl-divergence-base", base]
        self._run("--model", exact)
        # After eight bytes of name and three sizes.
        self.chunks = (
            np.fromfile(base, "<i4", CONTEXT * chunks, offset=20).reshape(chunks, -1).tolist()
        )

    def divergence_of(self, file):
        output = self._run("--model", file, "--kl-divergence")
        return float(re.search(r"Mean\s+KLD:\s+(\S+)", output)[1])

    def _run(self, *flags):
        command = list(map(str, [*self._command, *flags]))
        return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)


def float32_logprobs(chunks, folder, **options):
    exact = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **options
    )
    with torch.inference_mode():
        return [exact(torch.tensor([one])).logits[0, SCORED].log_softmax(-1) for one in chunks]


def ours(model, chunks, truths):
    """Its mean divergence, and its bits for each weight."""
    divergences = []
    for tokens, truth in zip(chunks, truths, strict=True):
        near = torch.from_numpy(all_logits(model, tokens)[SCORED]).log_softmax(-1)
        divergences.append((truth.exp() * (truth - near)).sum(-1).mean().item())
    count = sum(math.prod(tensor.shape) for tensor in model.spec.tensors() if tensor.is_matrix)
    return np.mean(divergences), 8 * model.backend._model.packed().size / count


def bits_in(file):
    matrices = [tensor for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) > 1]
    return 8 * sum(one.n_bytes for one in matrices) / sum(one.n_elements for one in matrices)


def print_row(name, own, tool, file):
    cells = "{:.6f} | {:.2f} | {:.6f} | {:.2f}".format(
        *own, tool.divergence_of(file), bits_in(file)
    )
    print(f"| {name} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--chunks", type=int, default=8, help=f"of {CONTEXT} tokens")
    parser.add_argument("--weights", nargs="*", default=["q8", "w8a8", "w8a8-reduced", "q4"])
    parser.add_argument("--files", nargs="*", default=["q8_0", "q4_0", "q4_k_m"])
    args = parser.parse_args()
    print("| | Mean KL divergence | Bits a weight | llama.cpp's | Its bits |")
    with tempfile.TemporaryDirectory() as scratch:
        if args.weights:
            tool = TheirTool(gguf_of(args.model, "f32"), args.chunks, scratch)
            truths = float32_logprobs(tool.chunks, folder := folder_of(args.model))
        for weights in args.weights:
            own = ours(load(folder, weights=weights), tool.chunks, truths)
            print_row(weights, own, tool, gguf_of(args.model, AS_GGUF[weights]))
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
