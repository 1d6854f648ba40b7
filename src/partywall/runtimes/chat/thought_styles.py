"""How each family of models sets its reasoning apart from its answer."""

import enum
from collections.abc import Callable
from dataclasses import dataclass


class Thinking(enum.Enum):
    NEVER = enum.auto()
    MAYBE = enum.auto()  # if the reply opens with a thought
    BEGUN = enum.auto()  # the template has opened it


@dataclass(frozen=True)
class ThoughtStyle:
    opens: str
    ends: str
    gap: str = ""  # between a thought and its answer
    padding: str = "\n"  # these characters are not part of either, at its start
    answer_opens: str = ""
    answer_ends: str = ""
    switch: str = ""  # it thinks only if this variable is set, in place of `enable_thinking`
    rereads_old_turns: bool = False  # and not only its thoughts since the user last spoke

    def texts(self) -> list[str]:
        return [self.opens, self.ends, self.answer_opens, self.answer_ends]

    def written(self, thought: str, answer: str, as_own: Callable[[str], str] = str) -> str:
        if answer:
            answer = as_own(self.answer_opens) + answer + as_own(self.answer_ends)
        return as_own(self.opens) + thought + as_own(self.ends) + self.gap + answer


THINK = ThoughtStyle("<think>", "</think>", gap="\n\n")

# A template has the first of these whose `opens` it names, and any empty answer.
THOUGHT_STYLES = (
    # Granite 3.3, and then 3.2.
    ThoughtStyle(
        "<think>",
        "</think>",
        answer_opens="<response>",
        answer_ends="</response>",
        switch="thinking",
    ),
    ThoughtStyle(
        "Here is my thought process:",
        "Here is my response:",
        gap="\n",
        padding=" \n",
        switch="thinking",
    ),
    ThoughtStyle("[THINK]", "[/THINK]", rereads_old_turns=True),  # Mistral
    ThoughtStyle("<|channel>thought", "<channel|>"),  # Gemma 4
    THINK,
)
