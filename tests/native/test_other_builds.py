"""The same bits from NEON and VNNI under emulation, and from builds with sanitizers."""

import dataclasses
import itertools
import os
import platform
import struct
import subprocess
from typing import get_args

import pytest

from harness.gguf import quantised
from harness.models import folder_of
from partywall.engine import _native
from partywall.engine.packing import choose_packings
from partywall.engine.pooling.encoder_model import normalized, relevance
from partywall.engine.pooling.encoder_spec import read_encoder_spec
from partywall.engine.weight_loader import find_slices
from partywall.weights_modes import WeightsMode
from tests.support import tiny_encoder
from tests.support.engine import ROOT, all_logits, load, random_tokens
from tests.support.families import FAMILIES
from tests.support.gguf_files import converted, described
from tests.support.marks import briefly
from tests.support.native import cmake
from tests.support.tiny import AWKWARD, BIASED, QWEN3, write_tiny_model
from tests.support.tiny_encoder import load_encoder, random_inputs

CHUNKS = [1, 2, 3, 5, 16, 7, 100, 150, 1, 1]
ARM = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
ARM += ["-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", "-DCMAKE_EXE_LINKER_FLAGS=-static"]


def ints(*values):
    return struct.pack(f"<{len(values)}i", *values)


def packed(value):
    """A name or a list of integers, as forward.cpp reads it: its length comes first."""
    return ints(len(value)) + (value.encode() if isinstance(value, str) else ints(*value))


def packed_spec(value):
    """As the fields of a native Spec."""
    text = value if isinstance(value, str) else ""
    items = [("", item) for item in value] if isinstance(value, tuple) else []
    if dataclasses.is_dataclass(value):
        text = type(value).__name__
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    number = struct.pack("<d", value if isinstance(value, int | float) else 0)
    inner = b"".join(packed(name) + packed_spec(item) for name, item in items)
    return ints(value is None) + number + packed(text) + ints(len(items)) + inner


def with_weights(folder, spec):
    yield packed_spec(spec)
    for rows in find_slices(folder, spec):
        arrays = rows.blocks() or [rows.read()]
        yield packed(rows.tensor.name) + ints(rows.first, *arrays[0].shape, rows.has_blocks)
        yield from (array.tobytes() for array in arrays)
    yield packed("")


def encoder_job_and_answer(folder, lengths, weights):
    network = read_encoder_spec(folder).network
    inputs = random_inputs(lengths, types=network.types.outputs)
    tokens, types = (tuple(itertools.chain(*lists)) for lists in zip(*inputs, strict=True))
    job = [
        packed("encoder"),
        packed_spec(choose_packings(network, weights)),
        *with_weights(folder, network),
        *map(packed, (lengths, tokens, types)),
    ]
    out = load_encoder(folder, weights=weights).run(inputs).ravel()
    answer = out.tobytes() + struct.pack("<d", relevance(out[0])) + normalized(out).tobytes()
    return b"".join(job), answer


def job_and_answer(folder, chunks, weights):
    model = load(folder, weights=weights)
    tokens = random_tokens(sum(chunks), 0)
    job = [
        packed("decoder"),
        packed_spec(model.backend.packings),
        ints(model.spec.layout.f16_per_page),
        *with_weights(folder, model.spec),
        ints(len(tokens) // 16 + 1),
    ]
    logits = all_logits(model, tokens)
    answer = []
    for count in chunks:
        job.append(ints(count, *tokens[:count]))
        last = logits[count - 1]
        token = model.kernels.pick_token(last, 0.8, 50, 0.9, 0.01, 5 << 61)
        answer += [
            logits[0 if count % 2 else count // 2 : count].tobytes(),
            struct.pack("<di", model.kernels.log_partition(last), token),
        ]
        tokens = tokens[count:]
        logits = logits[count:]
    return b"".join([*job, ints(0)]), b"".join(answer)


def build(folder, *settings):
    cmake("-S", ROOT, "-B", folder, *settings)
    cmake("--build", folder, "--parallel", os.cpu_count())
    return folder / "forward"


def agrees(command, job, answer):
    result = subprocess.run(command, input=job, capture_output=True, check=False)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    return result.stdout == answer


def one_layer_jobs(tmp_path_factory, modes):
    config = AWKWARD | {"num_hidden_layers": 1}
    folder = write_tiny_model(tmp_path_factory.mktemp("awkward"), **config)
    return [job_and_answer(folder, CHUNKS, weights) for weights in modes]


def gguf_job(tmp_path_factory, chunks):
    file = quantised(converted(tmp_path_factory.getbasetemp())["llama"], "Q4_K_M")
    return job_and_answer(described(file), chunks, "bf16")


@pytest.fixture(scope="module")
def awkward(tmp_path_factory, long):
    """Between them, these take every path through the kernels."""

    def job(config, weights):
        folder = write_tiny_model(tmp_path_factory.mktemp("awkward"), **AWKWARD | config)
        return job_and_answer(folder, CHUNKS, weights)

    def family_job(name, weights):
        folder = write_tiny_model(tmp_path_factory.mktemp("family"), **FAMILIES[name])
        return job_and_answer(folder, CHUNKS, weights)

    def encoder_job(config, lengths, weights):
        folder = tmp_path_factory.mktemp("awkward")
        tiny_encoder.write_tiny_encoder(folder, normalizes=False, **config)
        return encoder_job_and_answer(folder, lengths, weights)

    return [
        job(BIASED, "bf16"),
        job(QWEN3, "q8"),
        *(family_job(name, "bf16") for name in (FAMILIES if long else ["gemma4", "qwen3.5-moe"])),
        family_job("glm", "q8"),
        family_job("gemma4", "q4"),
        *one_layer_jobs(tmp_path_factory, ["q4", "w8a8-reduced"]),
        gguf_job(tmp_path_factory, CHUNKS[:6]),
        encoder_job(tiny_encoder.AWKWARD | {"num_hidden_layers": 1}, (1, 18, 5), "bf16"),
        encoder_job(tiny_encoder.ROBERTA | {"task": "rank"}, (3, 260), "q8"),
    ]


@pytest.fixture(scope="module")
def emulated(tmp_path_factory, long):
    if platform.machine() != "x86_64":
        pytest.skip("on Arm, NEON runs in every other test")
    folder = tmp_path_factory.mktemp("arm")
    level = "-DCMAKE_BUILD_TYPE=Release" if long else "-DCMAKE_CXX_FLAGS=-O1"  # quicker to compile
    return ["qemu-aarch64", build(folder, level, *ARM)]


@pytest.mark.parametrize("kernels", briefly("neon-dot", "neon", "portable"))
def test_arm_gives_the_same_bits(emulated, awkward, kernels):
    assert [agrees([*emulated, kernels, "2"], *job) for job in awkward] == [True] * len(awkward)


def test_the_experts_that_a_step_reads_say_nothing_of_another_domains_token(emulated, tmp_path):
    model = load(folder := write_tiny_model(tmp_path, **FAMILIES["granite-moe"]))

    def amounts_read(neighbours_owner):
        pairs = [ints(neighbours_owner, 5, token) for token in range(5, 25)]
        job = [packed("weights read"), packed_spec(model.backend.packings)]
        job.append(ints(model.spec.layout.f16_per_page))
        job += [*with_weights(folder, model.spec), ints(len(pairs)), *pairs]
        answer = subprocess.check_output([*emulated, "neon", "2"], input=b"".join(job))
        return set(struct.unpack(f"<{len(pairs)}i", answer))

    assert len(amounts_read(neighbours_owner=2)) > 1  # the same domain: the control
    assert len(amounts_read(neighbours_owner=3)) == 1


@pytest.mark.long
@pytest.mark.parametrize(("kernels", "weights"), [("neon", "bf16"), ("neon-dot", "w8a8")])
def test_neon_gives_the_same_bits_on_real_weights(emulated, kernels, weights):
    assert agrees([*emulated, kernels, "2"], *job_and_answer(folder_of(), [7, 1], weights))


@pytest.fixture(scope="module")
def release_build(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("the VNNI kernels are built only for x86-64")
    return build(tmp_path_factory.mktemp("release"), "-DCMAKE_BUILD_TYPE=Release")


@pytest.fixture(scope="module")
def each_packing(tmp_path_factory):
    """Of one layer, since every trapped instruction takes microseconds."""
    jobs = one_layer_jobs(tmp_path_factory, get_args(WeightsMode))
    return [*jobs, gguf_job(tmp_path_factory, CHUNKS[:2])]


@pytest.mark.long
@pytest.mark.parametrize("base", ["avx2", "avx512"])
def test_vnni_gives_the_same_bits_where_the_cpu_lacks_it(release_build, each_packing, base):
    if base not in [kernels.name for kernels in _native.supported_kernels()]:
        pytest.skip("only VNNI's own instructions are emulated")
    command = [release_build, f"{base}-vnni", "2"]
    assert [agrees(command, *job) for job in each_packing] == [True] * len(each_packing)


@pytest.mark.long
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_sanitizers_find_nothing(tmp_path, awkward, sanitizers):
    program = build(tmp_path, f"-DCMAKE_CXX_FLAGS=-O1 -fsanitize={sanitizers}")
    for kernels, job in itertools.product(_native.supported_kernels(), awkward):
        # ThreadSanitizer cannot map its shadow memory under every kernel's address randomisation.
        assert agrees(["setarch", "-R", program, kernels.name, "3"], *job)
