"""A model's chat template. It comes with the model, so it runs in a sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from partywall.engine.checkpoint import as_named, read_json
from partywall.errors import RequestError, SetupError, first_line


class _GenerationTag(Extension):
    """Jinja's {% generation %}, which marks the assistant's turns for training. It does nothing."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes for HTML, which models were not trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def variables_for(effort: str | None, options: Mapping[str, int | str]) -> dict[str, int | str]:
    """What a template is told about thinking. As in SGLang and vLLM, the options win."""
    if effort is None:
        return dict(options)
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", **options}


class ChatTemplate:
    """Renders messages as the text that the model was trained to read."""

    def __init__(
        self, source: str, special_names: Mapping[str, str], rewrite: Callable[[str], str] = str
    ) -> None:
        self.source = source
        self._special_names = special_names
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        tree = environment.parse(source)
        for data in tree.find_all(jinja2.nodes.TemplateData):
            data.data = rewrite(data.data)
        for constant in tree.find_all(jinja2.nodes.Const):
            if isinstance(constant.value, str):
                constant.value = rewrite(constant.value)
        names = {name: rewrite(text) for name, text in special_names.items()}
        self._template = environment.from_string(
            tree, globals={**names, "raise_exception": _refuse}
        )
        # Each render copies them, which is slow from the ChainMap that Jinja makes.
        self._template.globals = dict(self._template.globals)

    def with_own_text(self, rewrite: Callable[[str], str]) -> "ChatTemplate":
        """A copy in which all the text that the template itself holds is rewritten."""
        return ChatTemplate(self.source, self._special_names, rewrite)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        reply: bool = True,
        today: date | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        effort: str | None = None,
        options: Mapping[str, int | str] | None = None,
    ) -> str:
        """The conversation as the model reads it; with `reply`, up to where its answer starts."""
        today = today or datetime.now(UTC).date()
        try:
            return self._template.render(
                **variables_for(effort, options or {}),
                messages=messages,
                tools=tools or None,
                documents=None,
                add_generation_prompt=reply,
                strftime_now=today.strftime,
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(
                f"The model's chat template refused these messages: {first_line(error)}",
                param="messages",
            ) from error


class Templates(NamedTuple):
    """A checkpoint's, as transformers finds them."""

    default: ChatTemplate | None
    tool_use: ChatTemplate | None  # in its place, for a request with tools
    first: ChatTemplate | None  # the default, were there no `additional_chat_templates`


def read_templates(folder: Path, special_names: Mapping[str, str]) -> Templates:
    """Files win over tokenizer_config.json, whose default still serves if they have none."""
    path = folder / "chat_template.jinja"
    try:
        named = {"default": path.read_text(encoding="utf-8-sig")} if path.exists() else {}
        if not named:
            path = folder / "tokenizer_config.json"
            named = _by_name(read_json(path, optional=True).get("chat_template"))
        compiled = cache(lambda source: ChatTemplate(source, special_names) if source else None)
        first = compiled(named.get("default"))
        files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
        found = {"default": first, "tool_use": None if files else compiled(named.get("tool_use"))}
        for name in found.keys() & files:
            path = files[name]
            found[name] = compiled(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, LookupError, TypeError, jinja2.TemplateError) as error:
        where = as_named(path, folder)
        raise SetupError(f"cannot use the chat template in {where}: {first_line(error)}") from error
    return Templates(found["default"], found["tool_use"], first)


def _by_name(stated: Any) -> dict[str, Any]:
    if isinstance(stated, list):
        return {named["name"]: named["template"] for named in stated}
    return stated if isinstance(stated, dict) else {"default": stated}
