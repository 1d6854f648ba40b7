"""Compiles a request's output format, loosening its schemas no more than it must."""

import re
from dataclasses import replace
from typing import NamedTuple

from partywall.engine.schema_sandbox import TOO_HEAVY
from partywall.engine.structured_output import GrammarError, GrammarMatcher
from partywall.errors import RequestError, first_line
from partywall.runtimes.chat.call_styles import JsonSyntax
from partywall.runtimes.chat.grammar import lark_for, unenforceable
from partywall.runtimes.chat.loosening import loosened, loosest_for
from partywall.runtimes.chat.reply_style import ReplyStyle
from partywall.runtimes.chat.thought_styles import Thinking
from partywall.runtimes.embedded.loading import LoadedModel
from partywall.runtimes.embedded.provenance import SECOND_FORMAT
from partywall.runtimes.output_format import OutputFormat


class Compiled(NamedTuple):
    start: GrammarMatcher | None = None
    looseness: int = 0


def compile_grammar(
    loaded: LoadedModel,
    wanted: OutputFormat,
    style: ReplyStyle,
    thinking: Thinking,
    looseness: int | None,
) -> Compiled:
    """Raises RequestError. Given a looseness, it tries no other."""
    if not wanted:
        return Compiled()
    grammars = loaded.encoder.grammars
    if style.calls.is_bare and wanted.tools and wanted.schema and not wanted.must_call:
        message = (
            f"This model cannot take both `tools` and `{wanted.param}`: its calls are JSON too."
        )
        raise RequestError(message, param=wanted.param, code="unsupported_parameter")
    is_current = loaded.receipt_format > SECOND_FORMAT
    if style.calls.is_bare and not is_current:
        wanted = replace(wanted, parallel=False)
    if not isinstance(style.calls.arguments, JsonSyntax):
        # Only llguidance can tell that a strict schema is sound, and has no keyword that it skips.
        strict = tuple(tool for tool in wanted.tools if tool.parameters.strict)
        compile_grammar(
            loaded, OutputFormat(strict, must_call=True), ReplyStyle(), Thinking.NEVER, 0
        )
    step = looseness or 0
    last = loosest_for(wanted) if looseness is None else step
    while True:
        try:
            lark = lark_for(loosened(wanted, step), style, thinking, any_order=is_current)
            return Compiled(grammars.compile(lark, is_doubtful=bool(wanted.pattern)), step)
        except GrammarError as error:
            # Its first line starts with a place in the grammar, which the caller never saw.
            reason = re.sub(r"^at \d+\(\d+\): ", "", first_line(error))[:300]
        if step == last:
            raise unenforceable(wanted, reason)
        step = last if reason == TOO_HEAVY else step + 1  # each such try takes seconds
