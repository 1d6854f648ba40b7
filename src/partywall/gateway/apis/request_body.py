"""RequestBody is what the gateway needs of a request in any API, whatever its task."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from partywall.gateway.apis.fields import Fields, Label
from partywall.runtimes.job import Generation

_ONE_MODEL = "adapters are not served; ask the operator to serve the merged model"


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


EndUser = Annotated[Label, BeforeValidator(_as_text, json_schema_input_type=Label | int)]


class RequestBody(Fields):
    """The base of every request that becomes a job."""

    cache_salt: Label | None = Field(None, min_length=1)
    safety_identifier: EndUser = ""
    user: EndUser = ""
    prompt_cache_key: Label = ""

    # vLLM's and SGLang's. No tenant chooses its own place in a queue, or a request's id.
    harmless = frozenset({"priority", "request_id", "rid", "session_id", "custom_labels"})
    refused = {
        "extra_key": "use `cache_salt`",
        "lora_path": _ONE_MODEL,
        "extra_body": "put its fields at the top of the body, as the SDKs do",
    }

    @property
    def end_user(self) -> str:
        return self.safety_identifier or self.user

    def model_name(self, path_params: Mapping[str, str]) -> str:
        return path_params["model"]

    def generation(self) -> Generation:
        """Raises RequestError if the fields do not go together."""
        raise NotImplementedError
