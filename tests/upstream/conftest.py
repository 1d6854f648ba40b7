import pytest

from harness.partywall import gateway, upstream


@pytest.fixture(scope="package")
def in_front_of(tiny, tiny_folder):
    def start(*engines, **settings):
        settings = {"tokenizer": tiny_folder, **settings}
        table = upstream("sglang", *engines, **{k: v for k, v in settings.items() if v})
        return gateway({"@cf/acme/tiny": table}, key=tiny.keys[0])

    return start
