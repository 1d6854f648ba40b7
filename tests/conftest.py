import gc

import hypothesis
import pytest

from harness import launching
from harness.installing import installed
from harness.models import SMALL
from harness.partywall import partywall
from harness.peers import LLAMACPP_FLAGS, llamacpp
from tests.support.engine import load, load_real
from tests.support.tiny import write_tiny_model, write_tiny_model_for_engines


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run soaks and slow checks in full")
    parser.addoption("--peers", action="store_true", help="install and run vLLM and SGLang too")
    parser.addoption("--engines", action="store_true", help="run the guard in real engines too")


def pytest_configure(config):
    launching.may_fork = not config.getoption("long")
    # No example is timed, and only a long run draws new ones.
    hypothesis.settings.register_profile(
        "ours",
        deadline=None,
        derandomize=not config.getoption("long"),
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("ours")


def pytest_collection_modifyitems(config, items):
    for kind in ("long", "peers", "engines"):
        if not config.getoption(kind):
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(kind)])
            items[:] = [item for item in items if not item.get_closest_marker(kind)]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import is frozen, or each full pass of `gc` would stop a worker for 2 s."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    return load(tiny_folder, threads=1)


@pytest.fixture(scope="session")
def real_model():
    return load_real()


@pytest.fixture(scope="session")
def server():
    """The real model, with the tenants a and b."""
    with partywall(SMALL, "--context", 2048, "--cache-mb", 512) as running:
        yield running


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    with partywall(tiny_folder, "--context", 2048, "--threads", 1) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_llamacpp(tmp_path_factory):
    """Starts the real engine, set up for Partywall, on weights so small that it is quick."""
    folder = write_tiny_model_for_engines(tmp_path_factory.mktemp("gguf"))

    def start(*flags, **options):
        return llamacpp(*LLAMACPP_FLAGS, "--threads", 1, *flags, model=folder, **options)

    return start


@pytest.fixture
def sbert(monkeypatch):
    """sentence-transformers, the oracle for encoders. Only a long run installs it."""
    monkeypatch.syspath_prepend(installed("sentence-transformers"))
    import sentence_transformers

    return sentence_transformers


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARTYWALL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch, tmp_path):
    monkeypatch.setenv("PARTYWALL_DATA", str(tmp_path / "data"))
    monkeypatch.delenv("PARTYWALL_CONFIG", raising=False)
