"""The models that a gateway serves, by name."""

import time
from collections.abc import Mapping

from partywall.errors import RequestError
from partywall.runtimes.served import ServedModel
from partywall.store.tenants import Tenant


class Catalog:
    def __init__(self, models: Mapping[str, ServedModel]) -> None:
        self.models = models
        self.created = int(time.time())

    def open_to(self, tenant: Tenant) -> list[ServedModel]:
        return [model for name, model in self.models.items() if tenant.may_use(name)]

    def find(self, tenant: Tenant, name: str) -> ServedModel:
        # Another tenant's model is not even known to exist.
        if name not in self.models or not tenant.may_use(name):
            raise RequestError(
                f"There is no model {name[:200]!r}. /v1/models lists those that you can use.",
                status=404,
                param="model",
                code="model_not_found",
            )
        return self.models[name]
