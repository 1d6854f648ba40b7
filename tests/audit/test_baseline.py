"""An audit as a record, and what it says has changed since an earlier one."""

import json
from importlib.metadata import version

import pytest

from harness.partywall import run_audit
from partywall import api
from partywall.audit.audit_target import fingerprint
from tests.audit.hosted import KEYS, hosted
from tests.support.engine import ROOT

RELEASED = ROOT / "tests/release/115c44e/audit.json"
PROBES = ["shared-cache", "response-cache"]


@pytest.fixture(scope="module")
def provider():
    with hosted(context=2048) as running:
        yield running


@pytest.fixture(scope="module")
def earlier(provider):
    return provider.audit(probes=PROBES)


def changes(report):
    return {one["what"]: (one["before"], one["now"]) for one in report["baseline"]["changes"]}


def test_it_records_its_version_and_which_keys_it_used(earlier):
    assert earlier["version"] == version("partywall")
    assert earlier["key_fingerprints"] == {"A": fingerprint(KEYS[0]), "B": fingerprint(KEYS[1])}
    assert "secret" not in json.dumps(earlier)


def test_a_fingerprint_never_changes():
    assert fingerprint("sk-example") == "f8efead33f20"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_reads_a_file_that_windows_saved(provider, earlier, encoding, tmp_path):
    (file := tmp_path / "audit.json").write_text(json.dumps(earlier, indent=2), encoding)
    report = provider.audit(probes=["response-cache"], baseline=file)
    assert changes(report) == {"probe shared-cache": ("no_leak_found", None)}
    assert (report["baseline"]["started"], report["baseline"]["not_compared"]) == (
        earlier["started"],
        [],
    )


def test_it_names_each_change(earlier):
    earlier = earlier | {"version": "0.0.1", "model": "old"}
    with hosted(api="anthropic", caches={"part": True}, threshold=2048) as moved:
        probes = ["shared-cache", "stored"]
        report = moved.audit(keys=KEYS[::-1], probes=probes, baseline=earlier)
    marks = earlier["key_fingerprints"]
    found = changes(report)
    assert found.pop("cache.prompt_tokens")[1] > 2048
    assert found == {
        "verdict": ("no_leak_found", "leak"),
        "probe shared-cache": ("no_leak_found", "leak"),
        "probe stored": (None, "skipped"),
        "probe response-cache": ("no_leak_found", None),
        "cache.breakpoint": (None, "cache_control on a content part"),
        "base_url": (earlier["base_url"], f"{moved.origin}/v1"),
        "api": ("openai", "anthropic"),
        "model": ("old", moved.model),
        "context": (2048, 16_384),
        "version": ("0.0.1", version("partywall")),
        "key A": (marks["A"], marks["B"]),
        "key B": (marks["B"], marks["A"]),
    }


def test_the_command_compares_with_a_released_audit_and_keeps_its_status(provider, tmp_path):
    hostile = json.loads(RELEASED.read_text()) | {"model": "\x1b[2J<script>"}
    (file := tmp_path / "audit.json").write_text(json.dumps(hostile))
    page = tmp_path / "audit.html"
    flags = ["--yes", "--probes", "shared-cache", "--baseline", file, "--report", page]
    result = run_audit(provider, *flags)
    assert result.returncode == 0
    for shown in (result.stdout, page.read_text().replace("&#34;", '"')):
        assert "Since the audit of 2026-12-26T12:32:30Z" in shown
        assert 'The probe shared-cache was "leak", and is now "no leak found".' in shown
        assert "did not record its version or keys" in shown
    assert "\x1b" not in result.stdout
    assert "<script>" not in page.read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read .* No such file"),
        (b"", "is empty"),
        (b"<!doctype html>", "is not JSON at line 1"),
        (b"\xff\xd8\xff", "is not JSON"),
        (RELEASED.read_bytes()[:2000], "is not JSON at line"),
        (b"[" * 10**5, "is not JSON"),
        (b'["hunter2"]', "is not an audit"),
        (b'{"format": 2}', "has format 2"),
        (b'{"format": 1, "verdict": "hunter2"}', "not a whole audit: 'verdict'"),
        (RELEASED.read_bytes().replace(b'"name"', b'"nom"'), "'probes.0.name'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_anything_is_sent(provider, tmp_path, content, cause):
    file = tmp_path / "audit.json"
    if content is not None:
        file.write_bytes(content)
    provider.seen.clear()
    with pytest.raises(api.SetupError, match=cause) as error:
        provider.audit(baseline=file)
    assert (provider.seen, "hunter2" in str(error.value)) == ([], False)
