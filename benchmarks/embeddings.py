"""Texts to vectors, beside ONNX Runtime in f32 and llama.cpp in f16, all called in this process."""

import argparse
import itertools
import os
import random
import statistics
import sys
import time
from pydoc_data.topics import topics

import numpy as np
import tokenizers

from benchmarks.machine import cpu_name
from harness.gguf import gguf_of
from harness.installing import PEERS, installed
from harness.models import E5, MINILM, folder_of
from partywall.engine.host import choose_kernels, usable_cores
from partywall.engine.pooling.encoder_model import EncoderModel
from partywall.engine.pooling.encoder_spec import read_encoder_spec
from partywall.engine.pooling.encoder_tokenizer import EncoderTokenizer

OURS = "Partywall"
ONNX = "ONNX Runtime"
LLAMACPP = "llama.cpp"
_ONNX_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_SECONDS_TO_SETTLE = 0.2  # every contender's threads poll for a while after a call
_SECONDS_IN_A_TURN = 0.2  # at least
_TRIAL_ROUNDS = 2


def partywall(model, threads):
    """Like each contender, yields its settings as (description, function from texts to vectors)."""
    folder = folder_of(model)
    spec = read_encoder_spec(folder)
    tokenizer = EncoderTokenizer(folder, spec)
    encoder = EncoderModel(folder, spec, choose_kernels(None), threads, "bf16")
    yield "", lambda texts: encoder.run([tokenizer.encode(text) for text in texts])


def onnx_graphs(model):
    """As PyTorch exports it, and after ONNX Runtime's own optimiser for BERT has fused it."""
    name = model.rpartition("/")[2]
    graphs = {kind: PEERS / f"{name}-{kind}.onnx" for kind in ("plain", "fused")}
    if not graphs["fused"].exists():
        import torch
        import transformers
        from onnxruntime.transformers.optimizer import optimize_model

        class Exported(torch.nn.Module):
            """Takes its inputs by position, and gives only the tokens' vectors."""

            def __init__(self):
                super().__init__()
                self.bert = transformers.AutoModel.from_pretrained(
                    folder_of(model), attn_implementation="eager"
                )

            def forward(self, ids, mask, types):
                return self.bert(input_ids=ids, attention_mask=mask, token_type_ids=types)[0]

        torch.onnx.export(
            Exported().eval(),
            tuple(torch.ones(2, 8, dtype=torch.int64).tril(4) for _ in _ONNX_INPUTS),
            graphs["plain"],
            input_names=_ONNX_INPUTS,
            dynamic_axes={name: {0: "batch", 1: "length"} for name in _ONNX_INPUTS},
            dynamo=False,
        )
        config = transformers.AutoConfig.from_pretrained(folder_of(model))
        sizes = config.num_attention_heads, config.hidden_size
        fused = optimize_model(str(graphs["plain"]), "bert", *sizes)
        if not fused.get_fused_operator_statistics()["Attention"]:
            raise SystemExit("ONNX Runtime did not fuse attention, so it would not be at its best.")
        fused.save_model_to_file(str(graphs["fused"]))
    return graphs


def onnx_runtime(model, threads):
    sys.path.insert(0, str(installed("onnxruntime")))
    import onnxruntime

    tokenizer = tokenizers.Tokenizer.from_file(str(folder_of(model) / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def in_sorted_batches(session, size):
        def embed(texts):
            tokens = [tokenizer.encode(text).ids for text in texts]
            order = sorted(range(len(texts)), key=lambda index: -len(tokens[index]))
            sums = {}
            for first in range(0, len(order), size):
                batch = order[first : first + size]
                ids, mask, types = np.zeros((3, len(batch), len(tokens[batch[0]])), np.int64)
                for row, index in enumerate(batch):
                    ids[row, : len(tokens[index])] = tokens[index]
                    mask[row, : len(tokens[index])] = 1
                feed = dict(zip(_ONNX_INPUTS, (ids, mask, types), strict=True))
                for index, rows in zip(batch, session.run(None, feed)[0], strict=True):
                    sums[index] = rows[: len(tokens[index])].sum(axis=0)
            return unit([sums[index] for index in range(len(texts))])

        return embed

    options = onnxruntime.SessionOptions()  # by default, with every graph optimisation
    options.intra_op_num_threads = threads
    for kind, graph in onnx_graphs(model).items():
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        for size in (1, 4, 16):
            yield f"{kind}, batches of {size}", in_sorted_batches(session, size)


def llamacpp(model, threads):
    os.environ["LLAMA_CPP_LIB_PATH"] = str(installed("llamacpp-native") / "bin")
    sys.path.insert(0, str(installed("llamacpp-python")))
    from llama_cpp import Llama

    for flash in (False, True):
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash}
        llama = Llama(str(gguf_of(model, "f16")), embedding=True, verbose=False, **options)
        # It packs up to 512 tokens, and masks attention across them, which can cost more than
        # a batch saves.
        name = f"flash attention {'on' if flash else 'off'}"
        yield f"{name}, packed", lambda texts, llama=llama: unit(llama.embed(texts))
        yield f"{name}, singly", lambda texts, llama=llama: unit(list(map(llama.embed, texts)))


def unit(vectors):
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def loads_for(model):
    """Passages of Python's documentation, with lengths in tokens drawn evenly from a range."""
    spec = read_encoder_spec(folder_of(model))
    tokenizer = EncoderTokenizer(folder_of(model), spec)
    prose = (topics[name] for name in ("execmodel", "import", "types", "specialnames"))
    words = itertools.cycle(word for word in " ".join(prose).split() if len(word) < 20)
    lengths = random.Random(0)

    def passages(count, shortest, longest):
        def passage(length):
            text = ""
            while len(tokenizer.encode(longer := f"{text} {next(words)}").tokens) <= length:
                text = longer
            return text

        return [passage(lengths.randint(shortest, longest)) for _ in range(count)]

    loads = {
        "One query": ["How does Python find a module on import?"],
        "64 sentences of 8 to 40": passages(64, 8, 40),
        "32 passages of 16 to 256": passages(32, 16, 256),
    }
    if spec.context >= 512:
        loads["4 passages of 512"] = passages(4, 512, 512)
    return {
        name: (texts, sum(len(tokenizer.encode(text).tokens) for text in texts))
        for name, texts in loads.items()
    }


def turn(embed, texts):
    """The median seconds of a call."""
    time.sleep(_SECONDS_TO_SETTLE)
    seconds = []
    while sum(seconds) < _SECONDS_IN_A_TURN:
        began = time.perf_counter()
        embed(texts)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def in_turns(functions, texts, rounds):
    """By name, the seconds in each round. The order is shuffled, so that drift favours nobody."""
    seconds = {name: [] for name in functions}
    for _ in range(rounds):
        for name in random.sample(list(functions), len(functions)):
            seconds[name].append(turn(functions[name], texts))
    return seconds


def best_setting(settings, texts):
    trials = in_turns(settings, texts, _TRIAL_ROUNDS)
    return min(trials, key=lambda name: min(trials[name]))


def compare(contenders, texts, rounds):
    chosen = {name: best_setting(settings, texts) for name, settings in contenders.items()}
    functions = {name: contenders[name][setting] for name, setting in chosen.items()}
    seconds = in_turns(functions, texts, rounds)
    ours = functions[OURS](texts)
    for name, setting in chosen.items():
        line = f"  {name:12} {statistics.median(seconds[name]) * 1000:8.2f} ms"
        if name != OURS:
            low, middle, high = np.percentile(np.divide(seconds[name], seconds[OURS]), [25, 50, 75])
            cosine = (ours * functions[name](texts)).sum(axis=1).min()
            line += f", ratio {middle:.2f} ({low:.2f} to {high:.2f})"
            line += f", least cosine {cosine:.6f}; {setting}"
        print(line, flush=True)


def main():
    peers = {ONNX: onnx_runtime, LLAMACPP: llamacpp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[MINILM, E5], help="with mean pooling")
    parser.add_argument("--peers", nargs="*", choices=list(peers), default=list(peers))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(f"{cpu_name()}, {choose_kernels(None).name}, {args.threads} threads")
    for model in args.models:
        makers = {OURS: partywall} | {name: peers[name] for name in args.peers}
        contenders = {name: dict(make(model, args.threads)) for name, make in makers.items()}
        for load, (texts, tokens) in loads_for(model).items():
            print(f"{model}: {load}, {tokens} tokens in all; load average {os.getloadavg()[0]:.1f}")
            compare(contenders, texts, args.rounds)


if __name__ == "__main__":
    main()
