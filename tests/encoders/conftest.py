from types import SimpleNamespace

import pytest

from harness.models import MINILM, RERANKER, SMALL
from harness.partywall import gateway
from tests.support.tiny_encoder import write_tiny_encoder

MODELS = {
    "@acme/search": {"source": MINILM, "price": {"input": "0.02"}},
    "@acme/rank": {"source": RERANKER},
    "@acme/chat": {"source": SMALL, "context": 512, "cache_mb": 64},
}


@pytest.fixture(scope="session")
def search():
    """Real weights for each task, on one gateway. Its `model` is the one that embeds."""
    with gateway(MODELS, tenants="abc") as server:
        yield server


@pytest.fixture(scope="session")
def ranker(search):
    return SimpleNamespace(**vars(search) | {"origin": search.origin, "model": "@acme/rank"})


@pytest.fixture(scope="session")
def tiny_encoders(tmp_path_factory):
    tasks = ("embed", "rank")
    return {task: str(write_tiny_encoder(tmp_path_factory.mktemp(task), task)) for task in tasks}
