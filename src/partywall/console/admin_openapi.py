"""The admin API's OpenAPI document, made from the operations' own types."""

from functools import cache
from importlib.metadata import version
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter
from starlette.routing import compile_path

from partywall.admin.operations import OPERATIONS
from partywall.admin.operations.operation import JSON, PREFIX, Document, Listing, Operation
from partywall.console.credentials import role_needed
from partywall.json_values import Json

_REFERENCE = "#/components/schemas/{model}"
_DESCRIPTION = "If you have signed in to [the console](./), what you try here is done as you."
_TEXT = {"type": "string"}
_TEXT_OR_NULL = {"type": ["string", "null"]}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "For 24 hours, the same request with the same key gets the same answer.",
    "schema": _TEXT,
}

# Of the bodies. Swagger UI would otherwise fill every field, with values that are refused.
_EXAMPLES: dict[str, Json] = {
    "add_tenant": {"name": "acme", "contact": "security@acme.example", "monthly_budget": "500.00"},
    "change_tenant": {"requests_per_minute": 600},
    "add_key": {"label": "Staging"},
    "change_key": {"label": "Production"},
    "rotate_key": {"overlap_seconds": 3600},
    "add_credential": {"name": "Grafana", "role": "metrics"},
    "switch_model": {"to": "fallback"},
    "drain_replica": {"replica": "http://gpu-1:30000"},
    "restore_model": {"timeout": 600},
    "open_incident": {"model": "@acme/large", "summary": "Reported by a customer."},
    "set_window": {"since": "2026-12-01T09:30:00Z", "reason": "The bad flag went out then."},
    "draft_notices": {"message": "The engine has been replaced."},
    "publish_notices": {"message": "The engine has been replaced."},
}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


@cache
def admin_document() -> Json:
    error = _object(error=_object(message=_TEXT, code=_TEXT, param=_TEXT_OR_NULL))
    schemas = {"Error": error}
    paths: dict[str, Json] = {}
    for operation in OPERATIONS.values():
        methods = paths.setdefault(PREFIX + compile_path(operation.path)[1], {})
        methods[operation.method.lower()] = _describe(operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Partywall's admin API",
            "version": version("partywall"),
            "description": _DESCRIPTION,
        },
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"credential": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"credential": []}],
    }


def _describe(operation: Operation, schemas: Json) -> Json:
    taken = _schema_of(operation.takes, schemas)
    fields = taken["properties"]
    required = taken.get("required", [])
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": fields.pop(name)}
        for name in compile_path(operation.path)[2]
    ]
    role = role_needed(operation.method, operation.path).name.lower()
    error = {JSON: {"schema": {"$ref": _REFERENCE.format(model="Error")}}}
    described: Json = {
        "operationId": operation.name,
        "summary": operation.handler.__doc__,
        "description": f"It needs the role `{role}`.",
        "tags": [operation.path.split("/")[1]],
        "parameters": parameters,
        "responses": {
            "200": {"description": "Done.", "content": _content_of(operation, schemas)},
            "default": {"description": "An error that names its cause.", "content": error},
        },
    }
    if operation.method != "GET":
        parameters.append(_IDEMPOTENCY_KEY)
    if not operation.has_a_body:
        parameters += [{"name": name, "in": "query", "schema": one} for name, one in fields.items()]
    elif fields:
        for one in fields.values() if operation.method == "PATCH" else ():
            one.pop("default", None)  # a generated client would send it
        body = taken | {"required": [name for name in required if name in fields]}
        content = {JSON: {"schema": body, "example": _EXAMPLES[operation.name]}}
        described["requestBody"] = {"required": bool(body["required"]), "content": content}
    return described


def _content_of(operation: Operation, schemas: Json) -> Json:
    returns = get_type_hints(operation.handler)["return"]
    if Document in (returns, *get_args(returns)):
        return {"*/*": {"schema": {}}}
    if get_origin(returns) is not Listing:
        return {JSON: {"schema": _schema_of(returns, schemas)}}
    rows = {"type": "array", "items": _schema_of(get_args(returns)[0], schemas)}
    return {JSON: {"schema": _object(data=rows, next=_TEXT_OR_NULL)}}


def _schema_of(kind: Any, schemas: Json) -> Json:
    schema = TypeAdapter(kind).json_schema(ref_template=_REFERENCE)
    schemas |= schema.pop("$defs", {})
    return schema
