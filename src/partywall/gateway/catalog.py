"""The models that a gateway serves, by name."""

import time
from collections.abc import Mapping

from partywall.errors import RequestError
from partywall.runtimes.protocol import Runtime


class Catalog:
    def __init__(self, runtimes: Mapping[str, Runtime]) -> None:
        self.runtimes = runtimes
        self.created = int(time.time())

    def find(self, name: str) -> Runtime:
        if name not in self.runtimes:
            raise RequestError(
                f"There is no model {name[:200]!r}. /v1/models lists those that you can use.",
                status=404,
                param="model",
                code="model_not_found",
            )
        return self.runtimes[name]

    def find_serving(self, name: str) -> Runtime:
        runtime = self.find(name)
        if runtime.state != "serving":
            raise RequestError(
                f"The model {name!r} is not serving: it is {runtime.state}.",
                status=503,
                code="model_unavailable",
            )
        return runtime
