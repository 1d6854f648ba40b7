"""Removes one safeguard from a copy of the source, and requires a test to fail."""

import os
import shutil
import subprocess
import sys

import nanobind
import pytest

from tests.support.engine import ROOT
from tests.support.native import cmake

MACHINE = "tests/isolation/test_state_machine.py"
LAYERS = "tests/isolation/test_layers.py"
POOL = "tests/isolation/test_pool.py"
PAGES_CPP = "engine/native/pages.cpp"
MUTANTS = {
    "wiping": ("isolation/memory.py", "self.wipe(page)", "pass", [MACHINE, LAYERS]),
    "wiping scratch": ("isolation/memory.py", "self.scratch[:size] = 0", "pass", [MACHINE, LAYERS]),
    "owner check": (PAGES_CPP, "check_owner(table, segment, index);", "", [MACHINE, LAYERS]),
    "length check": (PAGES_CPP, "check_length(table, segment, index);", "", [MACHINE, LAYERS]),
    "generations": ("isolation/memory.py", "self.generations[page] += 1", "pass", [LAYERS]),
    "a domain for each tenant": (
        "isolation/domain.py",
        "Domain(tenant, bytes([digest[0] | 0x80]) + digest[1:])",
        "Domain('a', b'the same')",
        [MACHINE, POOL],
    ),
    "a domain for each end user": (
        "isolation/domain.py",
        "if user is not None:",
        "if False:",
        [POOL],
    ),
    "keeping nothing": ("isolation/prefix_tree.py", "not domain.keeps", "False", [POOL]),
    "the parent in an edge": ("isolation/prefix_tree.py", "return parent,", "return None,", [POOL]),
    "caching only full pages": ("isolation/lease.py", "rows < PAGE_TOKENS", "not rows", [POOL]),
    "releasing pages": (
        "engine/roster.py",
        ".pop(sequence).release()",
        ".pop(sequence)",
        [MACHINE],
    ),
}
BRIEF = ["wiping", "owner check", "length check"]


class Copy:
    def __init__(self, folder):
        self.folder, self.package = folder, folder / "src/partywall"
        shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "CMakeLists.txt", folder)
        settings = ["-DSKBUILD=1", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
        cmake(
            "-S", folder, "-B", folder / "build", f"-DPython_EXECUTABLE={sys.executable}", *settings
        )

    def passes(self, test):
        cmake("--build", self.folder / "build", "--parallel", os.cpu_count())
        cmake("--install", self.folder / "build", "--prefix", self.folder / "src")
        # -S leaves out the editable install's import hook, which would find the original.
        path = os.pathsep.join([str(self.folder / "src"), *sys.path])
        result = subprocess.run(
            [sys.executable, "-SB", "-m", "pytest", "-xq", "-p", "no:cacheprovider", test],
            env={**os.environ, "PYTHONPATH": path},
            cwd=ROOT,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode in (0, 1), result.stdout + result.stderr
        return result.returncode == 0


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return Copy(tmp_path_factory.mktemp("mutant"))


def test_the_unchanged_copy_passes(copy):
    assert copy.passes(LAYERS)


@pytest.mark.parametrize(
    "safeguard",
    [pytest.param(name, marks=[] if name in BRIEF else pytest.mark.long) for name in MUTANTS],
)
def test_a_test_fails_without(copy, safeguard):
    name, old, new, tests = MUTANTS[safeguard]
    file = copy.package / name
    source = file.read_text()
    assert source.count(old) == 1
    file.write_text(source.replace(old, new))
    try:
        assert [test for test in tests if copy.passes(test)] == []
    finally:
        file.write_text(source)
