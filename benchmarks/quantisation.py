"""How far q8 and llama.cpp's Q8_0 each stray from float32, on the same tokens of real text."""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from harness.models import SMALL, folder_of
from harness.peers import gguf_of, installed
from tests.support.engine import all_logits, load

CONTEXT = 512
CHUNKS = 8


def theirs(model):
    """The mean divergence by llama.cpp's own tool, and the chunks of tokens that it read."""
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text")
        base = Path(folder, "base")
        text.write_text("\n".join(topics[name] for name in ("execmodel", "import", "types")))
        command = [installed("llamacpp-native") / "bin/llama-perplexity", "--file", text]
        command += [
            "--ctx-size",
            str(CONTEXT),
            "--chunks",
            str(CHUNKS),
            "--kl-divergence-base",
            base,
        ]
        options = {"capture_output": True, "text": True, "check": True}
        subprocess.run([*command, "--model", gguf_of(model, "f32")], **options)
        quantised = ["--model", gguf_of(model, "q8_0"), "--kl-divergence"]
        result = subprocess.run([*command, *quantised], **options)
        # After eight bytes of name and three sizes.
        chunks = np.fromfile(base, "<i4", CONTEXT * CHUNKS, offset=20).reshape(CHUNKS, CONTEXT)
    return float(re.search(r"Mean\s+KLD:\s+(\S+)", result.stdout + result.stderr)[1]), chunks


def ours(model, chunks):
    folder = folder_of(model)
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    quantised = load(folder, weights="q8")
    divergences = []
    scored = slice(CONTEXT // 2, CONTEXT - 1)  # as in their tool
    for tokens in chunks.tolist():
        with torch.inference_mode():
            truth = exact(torch.tensor([tokens])).logits[0, scored].log_softmax(-1)
        near = torch.from_numpy(all_logits(quantised, tokens)[scored]).log_softmax(-1)
        divergences.append((truth.exp() * (truth - near)).sum(-1).mean().item())
    return np.mean(divergences)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    model = parser.parse_args().model
    peer, chunks = theirs(model)
    own = ours(model, chunks)
    print(f"Mean KL divergence: q8 {own:.5f}, Q8_0 {peer:.5f}, a ratio of {own / peer:.2f}")


if __name__ == "__main__":
    main()
