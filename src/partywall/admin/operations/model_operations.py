"""Operations on models, and on the config that lists them."""

from typing import Annotated

from pydantic import Field

from partywall.admin.operations.inputs import FilledLine, Input, Paging, Whole
from partywall.admin.operations.operation import Effort, Listing, Operations
from partywall.admin.restore import SECONDS_TO_RESTORE
from partywall.admin.service import AdminService
from partywall.json_values import Json

operations = Operations()


class OfAModel(Input):
    name: str


class ModelSwitch(OfAModel):
    to: str | None = Field(default=None, description="A role or a runtime. Default: the other.")


class ReplicaDrain(OfAModel):
    replica: FilledLine = Field(description="Its URL.")
    draining: bool = Field(default=True, description="False puts it back.")


class ModelRestore(OfAModel):
    timeout: Annotated[Whole, Field(ge=1)] = SECONDS_TO_RESTORE


@operations.at("GET /models")
def list_models(admin: AdminService, given: Paging) -> Listing[Json]:
    """List the models, with each one's state, protection, price and replicas."""
    # A command shows them in the config's order.
    return Listing(list(admin.models().values()), lambda model: [model["name"]], is_sorted=False)


@operations.at("GET /models/{name:path}")
def show_model(admin: AdminService, given: OfAModel) -> Json:
    """Show a model."""
    return admin.model(given.name)


@operations.at("POST /models/{name:path}/switch")
def switch_model(admin: AdminService, given: ModelSwitch) -> Json:
    """Send a model's new requests to its other runtime."""
    return admin.switch_model(given.name, given.to)


@operations.at("POST /models/{name:path}/drain")
def drain_replica(admin: AdminService, given: ReplicaDrain) -> Json:
    """Send a replica no new requests, from any gateway. Those under way finish."""
    return admin.drain_replica(given.name, given.replica, draining=given.draining)


@operations.at("POST /models/{name:path}/quarantine")
def quarantine_model(admin: AdminService, given: OfAModel) -> Json:
    """Stop the runtime that serves a model, on every gateway."""
    return {"name": given.name, "role": admin.quarantine_model(given.name), "state": "quarantined"}


@operations.at("POST /models/{name:path}/restore", Effort.SLOW)
def restore_model(admin: AdminService, given: ModelRestore) -> Json:
    """Probe a quarantined model, and serve it again if it passes. See `restored`."""
    return admin.restore_model(given.name, given.timeout)


@operations.at("GET /status", Effort.SLOW)
def status(admin: AdminService, given: Input) -> Json:
    """What is wrong, with what to do next; and this gateway's last hour."""
    return admin.status()


@operations.at("POST /reload", Effort.SLOW)
def reload(admin: AdminService, given: Input) -> Json:
    """Have this gateway read its config again."""
    return admin.reload()
