from tests.admin.conftest import cluster, open_shop, url

__all__ = ["cluster", "open_shop", "url"]
