"""PromptRenderer turns a chat into a prompt's text, through one template."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import chain

from partywall.engine.chat_template import ChatTemplate, variables_for
from partywall.engine.special_tokens import SpecialTokenEscaper, TemplateMarks
from partywall.errors import RequestError
from partywall.json_values import Json
from partywall.runtimes.chat import histories, tool_calls
from partywall.runtimes.chat.chat_format import ChatFormat, examples_from
from partywall.runtimes.chat.thought_styles import Thinking
from partywall.runtimes.chat.tool_calls import Messages
from partywall.runtimes.job import Chat

# Marks where a message that is to be continued ends. It is a noncharacter.
_CUT = "\ufdd1"


class FirstPromptRenderer:
    """What receipts up to the third format were made with. PromptRenderer adds to it."""

    def __init__(self, chat_format: ChatFormat, escaper: SpecialTokenEscaper) -> None:
        self.format = chat_format
        self._escaper = escaper

    def render(self, chat: Chat, today: date | None) -> str:
        """Any special token's text that the caller wrote is escaped."""
        messages, tools = self._given(chat)
        if not self.format.knows_tools:
            messages = tool_calls.as_plain_chat(messages, tools)
            tools = []
        hide = self._escaper.hide
        return self._run(self.format.template, chat, hide(messages), hide(tools), today)

    def as_other_engines_do(self, chat: Chat, tools: Messages) -> str:
        """They read special tokens in messages, and leave tools to the template."""
        messages = tool_calls.with_arguments_parsed(chat.template_messages())
        if self.format.style.calls.has_short_ids:
            messages = histories.with_short_ids(messages)
        return self._run(self.format.template, chat, messages, tools, None)

    def thinking_after(self, text: str, chat: Chat) -> Thinking:
        thoughts = self.format.style.thoughts
        if not self.format.thinks or (thoughts.switch and not self._is_switched_on(chat)):
            return Thinking.NEVER
        if chat.is_continued:
            begun = chat.messages[-1]["content"]
            # A caller cannot write a special token, and so cannot open a thought with one.
            opens = self.format.style.markers.as_read(thoughts.opens)
            is_open = begun.rfind(opens) > begun.rfind(thoughts.ends)
            return Thinking.BEGUN if is_open else Thinking.NEVER
        if (text := text.rstrip()).endswith(thoughts.ends):
            return Thinking.NEVER
        return Thinking.BEGUN if text.endswith(thoughts.opens) else Thinking.MAYBE

    def _is_switched_on(self, chat: Chat) -> bool:
        variables = variables_for(chat.effort, chat.template_options)
        return bool(
            variables.get(self.format.style.thoughts.switch, variables.get("enable_thinking"))
        )

    def _given(self, chat: Chat) -> tuple[list[Json], list[Json]]:
        chat = replace(chat, keeps_developer=self.format.knows_developer)
        tools = [tool.described() for tool in chat.output_format.tools]
        return tool_calls.with_arguments_parsed(chat.template_messages()), tools

    def _other_forms(self, messages: Messages) -> Iterator[Messages]:
        return histories.simpler_forms(messages)

    def _run(
        self,
        template: ChatTemplate,
        chat: Chat,
        messages: Messages,
        tools: Messages,
        today: date | None,
    ) -> str:
        render = partial(
            template.render,
            reply=not chat.is_continued,
            today=today,
            tools=tools,
            effort=chat.effort,
            options=chat.template_options,
        )
        if not chat.is_continued:
            return self._some_form(render, messages)
        last = {**messages[-1], "content": messages[-1]["content"] + _CUT}
        text, cut, _ = self._some_form(render, [*messages[:-1], last]).rpartition(_CUT)
        if not cut:
            message = "This model's chat template leaves out the message that is to be continued."
            raise RequestError(message, param="messages")
        return text

    def _some_form(self, render: Callable[[Messages], str], messages: Messages) -> str:
        try:
            return render(messages)
        except RequestError:
            for simpler in self._other_forms(messages):
                if simpler != messages:
                    with suppress(RequestError):
                        return render(simpler)
            raise


class PromptRenderer(FirstPromptRenderer):
    """Fills in what the template leaves out, and trusts only the special tokens that it wrote."""

    def __init__(self, chat_format: ChatFormat, escaper: SpecialTokenEscaper) -> None:
        super().__init__(chat_format, escaper)
        self._marked = chat_format.template.with_own_text(escaper.as_own)
        self._marks = TemplateMarks(escaper, examples_from(self._marked))

    def render(self, chat: Chat, today: date | None) -> str:
        messages, tools = map(self._marks.hide, self._given(chat))
        style = self.format.style
        as_own = self._escaper.as_own
        if self.format.drops_thoughts:
            # The answer of a message that is to be continued is not over.
            thoughts = (
                replace(style.thoughts, answer_ends="") if chat.is_continued else style.thoughts
            )
            messages = histories.with_thoughts_in_text(messages, thoughts, as_own)
        if not self.format.knows_tools:
            messages = tool_calls.as_plain_chat(messages, tools)
            tools = []
        elif self.format.drops_calls:
            role = self.format.result_role
            messages = tool_calls.with_calls_in_text(messages, style.calls, role, as_own)
        if style.calls.has_short_ids:
            messages = histories.with_short_ids(messages)
        if switch := style.thoughts.switch:
            options = {**chat.template_options, switch: self._is_switched_on(chat)}
            chat = replace(chat, template_options=options)
        text = self._marks.settled(self._run(self._marked, chat, messages, tools, today))
        closed, opening = style.calls.reopens
        return text + opening * (text.endswith(closed) and not chat.is_continued)

    def _other_forms(self, messages: Messages) -> Iterator[Messages]:
        return chain(histories.simpler_forms(messages), histories.simplest_forms(messages))
