"""RequestBody is what the gateway needs of a request in any API, whatever its task."""

from collections.abc import Mapping

from pydantic import Field

from partywall.gateway.apis.fields import Fields, Label
from partywall.runtimes.job import Generation


class RequestBody(Fields):
    """The base of every request that becomes a job."""

    cache_salt: Label | None = Field(None, min_length=1)
    safety_identifier: Label = ""
    user: Label = ""
    prompt_cache_key: Label = ""

    @property
    def end_user(self) -> str:
        return self.safety_identifier or self.user

    def model_name(self, path_params: Mapping[str, str]) -> str:
        return path_params["model"]

    def generation(self) -> Generation:
        """Raises RequestError if the fields do not go together."""
        raise NotImplementedError
