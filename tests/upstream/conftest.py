import pytest

from harness.partywall import gateway, partywall, upstream
from tests.support.stand_in import CONTEXT


@pytest.fixture(scope="package")
def tiny(tiny_folder):
    with partywall(tiny_folder, "--context", CONTEXT, "--threads", 1) as running:
        yield running


@pytest.fixture(scope="package")
def in_front_of(tiny, tiny_folder):
    def start(*engines, **settings):
        settings = {"tokenizer": tiny_folder, **settings}
        table = upstream("sglang", *engines, **{k: v for k, v in settings.items() if v})
        return gateway({"@cf/acme/tiny": table}, key=tiny.keys[0])

    return start
