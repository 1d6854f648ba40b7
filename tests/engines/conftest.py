"""Guarded SGLang in every run; vLLM and unguarded engines in a long one. All run real weights."""

import platform

import pytest

from harness.peers import lab_engine
from tests.support.engine_setups import logging_compilations

ENGINES = ["sglang", pytest.param("vllm", marks=pytest.mark.long)]


@pytest.fixture(scope="session", params=ENGINES)
def name(request):
    if platform.machine() != "x86_64":
        pytest.skip("the engines' CPU builds are installed only on x86-64")
    return request.param


# In float32, since many CPUs can only emulate bfloat16.
@pytest.fixture(scope="session")
def _plain(name):
    with lab_engine(name, guarded=False, dtype="float32", alter=logging_compilations) as engine:
        yield engine


@pytest.fixture(scope="session")
def _guarded(name):
    with lab_engine(name, guarded=True, dtype="float32", alter=logging_compilations) as engine:
        yield engine


@pytest.fixture
def plain(_plain):
    _plain.plant("")
    return _plain


@pytest.fixture
def guarded(_guarded):
    _guarded.plant("")
    return _guarded
