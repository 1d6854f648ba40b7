"""The table of versions, against the names that engines really give themselves."""

import pytest

from partywall.config import read_config
from partywall.errors import SetupError
from partywall.runtimes.upstream.known_bad import built_in, judge


@pytest.mark.parametrize(
    ("runtime", "version", "refusal", "warnings"),
    [
        ("sglang", "0.5.13.post1", "upgrade it to 0.5.22", []),
        ("sglang", "0.5.22rc1", "30233", []),
        ("sglang", "0.5.21-acme", "30233", []),
        ("sglang", "0.5.22.dev3+g1a2b3c", "30233", []),
        ("sglang", "0.5.22.post1", None, []),
        ("sglang", "1.0.1", None, []),
        ("vllm", "0.9.2", "upgrade it to 0.30.0", []),
        ("vllm", "0.28.0+rocm720", "CVE-2026-105752", []),
        ("vllm", "0.32.0+cpu", None, []),
        ("vllm", "0.1.dev1+g78ce15fa", None, ["no release number"]),
        ("vllm", "None", None, ["no release number"]),
        ("llamacpp", "b11392-dbe4c3e", "CVE-2026-107183", ["133710", "unconfirmed"]),
        ("llamacpp", "b11393-dbe4c3e", None, ["133710", "unconfirmed"]),
        ("llamacpp", "b12608-93cb37ea7", None, ["unconfirmed"]),
        ("llamacpp", "b412-2ddd58b", None, ["no release number"]),  # inside another repository
        ("llamacpp", "b1-3c585b3", None, ["no release number"]),
    ],
)
def test_a_version_is_judged(runtime, version, refusal, warnings):
    verdict = judge(runtime, version, [])
    assert refusal in verdict.refusal if refusal else verdict.refusal is None
    assert all(part in one for part, one in zip(warnings, verdict.warnings, strict=True))


def test_every_entry_has_a_source():
    assert {entry.runtime for entry in built_in()} == {"sglang", "vllm", "llamacpp"}
    assert all(entry.source for entry in built_in())


def read(tmp_path, text):
    (path := tmp_path / "partywall.toml").write_text(text)
    return read_config(path).known_bad


ENTRY = '[[known_bad]]\nruntime = "vllm"\nreason = "it leaks"\n'


def test_an_operator_can_add_to_it_and_cannot_take_from_it(tmp_path):
    added = read(tmp_path, ENTRY + 'since = "0.33.0"\nfixed_in = "v0.33.2"')
    versions = ("0.32.9", "0.33.0rc1", "0.33.1", "0.33.2rc1", "0.33.2")
    refused = [bool(judge("vllm", version, added).refusal) for version in versions]
    assert refused == [False, True, True, True, False]
    assert judge("vllm", "0.28.0", read(tmp_path, ENTRY + 'action = "warn"')).refusal


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ENTRY + 'fixed_in = "soon"', "known_bad[0].fixed_in: it should be a version"),
        (ENTRY + "fixed_in = 0.30", "known_bad[0].fixed_in: input should be a valid string"),
        (ENTRY + 'since = "2"\nfixed_in = "1"', "should be later than since"),
        (ENTRY + 'fixed = "1"', "did you mean fixed_in?"),
        (ENTRY.replace("vllm", "vLLM"), "did you mean vllm?"),
        (ENTRY.replace('reason = "it leaks"', ""), "known_bad[0].reason: this is required"),
        (ENTRY.replace("[[known_bad]]", "[known_bad]"), "in double brackets"),
    ],
)
def test_a_wrong_entry_is_explained(tmp_path, text, cause):
    with pytest.raises(SetupError) as raised:
        read(tmp_path, text)
    assert cause in str(raised.value)
