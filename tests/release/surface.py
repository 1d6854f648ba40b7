"""Reads what programs can rely on: flags, routes, fields, metrics and Python names."""

import inspect
import re

import typer
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from partywall import api
from partywall.cli.main import app
from tests.support.clients import admin, call, command, eventually

ADMIN_ROUTES = ["GET /", "GET /state", "GET /metrics", "POST /quarantine", "POST /restore"]


def flags(group=None, path="partywall"):
    """One line for each command, argument and spelling of an option."""
    group = group or typer.main.get_command(app)
    lines = [path]
    arguments = [one for one in group.params if one.param_type_name == "argument"]
    lines += [f"{path} argument {n} required={one.required}" for n, one in enumerate(arguments)]
    for option in (one for one in group.params if one not in arguments):
        about = f"required={option.required} default={option.default} env={option.envvar}"
        lines += [f"{path} {spelling} {about}" for spelling in option.opts]
    shown = CliRunner().invoke(app, [*path.split()[1:], "--help"]).output
    for option, choices in re.findall(r"(--[\w-]+) \W?(\w+(?:\|\w+)+)", shown):
        lines += [f"{path} {option} {choice}" for choice in choices.split("|")]
    for name, child in getattr(group, "commands", {}).items():
        lines += flags(child, f"{path} {name}")
    return lines


def python_names():
    lines = [f"partywall.api.{name}" for name in api.__all__]
    for function in (api.audit, api.verify):
        for position, one in enumerate(inspect.signature(function).parameters.values()):
            place = "keyword" if one.kind is one.KEYWORD_ONLY else position
            default = "required" if one.default is one.empty else one.default
            lines.append(f"{function.__name__}({one.name}) {place} {default}")
    return lines


def routes_and_fields(server):
    document = call(server, "/openapi.json").json()
    lines = []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            lines.append(route := f"{method.upper()} {path}")
            lines += [f"{route} {one['in']} {one['name']}" for one in operation["parameters"]]
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                lines += [f"{route} body {name}" for name in _fields(schema, document)]
    lines += [f"GET {path}" for path in ("/docs", "/openapi.json") if call(server, path).is_success]
    for route in ADMIN_ROUTES:
        method, path = route.split()
        # Without the console's header an action is refused, which shows that it is there.
        if admin(server, path, method=method).status_code in (200, 403):
            lines.append(f"admin {route}")
    return lines


def _fields(schema, document, path=""):
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    yield from (path + name for name in schema.get("x-refused", ()))  # taken if they are empty
    for name, inner in schema.get("properties", {}).items():
        yield path + name
        yield from _fields(inner, document, f"{path}{name}.")
    for inner in (*schema.get("anyOf", []), schema.get("items")):
        if inner:
            yield from _fields(inner, document, path)


def metrics(server):
    """The server must replay every response, and run its sentinel."""

    def series():
        families = text_string_to_metric_families(admin(server, "/metrics").text)
        return {f"{s.name} {sorted(s.labels)}" for family in families for s in family.samples}

    call(server, "/v1/completions", {"prompt": "a"})
    eventually(lambda: all(word in str(series()) for word in ("replays_total", "sentinel_")))
    return series()


def surface(server):
    parts = {
        "flags": flags(),
        "routes": routes_and_fields(server),
        "metrics": metrics(server),
        "python": python_names(),
        "faults": [line.split()[0] for line in command("lab").stdout.splitlines()[1:]],
    }
    return {name: sorted(set(lines)) for name, lines in parts.items()}
