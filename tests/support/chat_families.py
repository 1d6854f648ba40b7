"""Each family's chat template and special tokens, and a reply as its model would write it."""

from typing import NamedTuple

from tests.support.scripted import template_file

# Gemma 3's puts the system message in the user's turn, and takes only turns that alternate.
GEMMA_3 = """
{%- set has_rules = messages[0].role == 'system' %}
{%- for one in messages[1 if has_rules else 0:] %}
{%- if (one.role == 'user') != loop.index is odd %}{{ raise_exception('Take turns.') }}{% endif %}
{{- '<start_of_turn>' ~ ('user' if one.role == 'user' else 'model') ~ '\\n' }}
{%- if has_rules and loop.first %}{{ messages[0].content ~ '\\n\\n' }}{% endif %}
{{- one.content | trim ~ '<end_of_turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"""
# Granite 3.2's differs from 3.3's in the words that it asks for.
_GRANITE_3_3_ASKS = "between <think></think> and write your response between <response></response>"
_GRANITE_3_2_ASKS = "after 'Here is my thought process:', then 'Here is my response:'"

_GRANITE = ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"]
_MISTRAL = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
_MISTRAL += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
_GLM = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
_GEMMA_3 = ["<start_of_turn>", "<end_of_turn>"]
_GEMMA_4 = ["<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>"]
_GEMMA_4 += ["<channel|>", "<|tool_response>", "<tool_response|>"]


class Family(NamedTuple):
    file: str
    specials: list[str]
    calls: str  # of `get_time`, for Oslo and then Lima
    thought: str = ""  # `Hm.`, with all that goes around it

    @property
    def template(self):
        if self.file == "gemma-3":
            return GEMMA_3
        source = template_file(self.file).read_text()
        is_3_2 = self.thought.startswith("Here")
        return source.replace(_GRANITE_3_3_ASKS, _GRANITE_3_2_ASKS) if is_3_2 else source


def _both(call, between=""):
    return between.join(call.replace("CITY", city) for city in ("Oslo", "Lima"))


_JSON = '{"name": "get_time", "arguments": {"city": "CITY"}}'
_HERMES = _both(f"<tool_call>\n{_JSON}\n</tool_call>", "\n")
_LIST = f"[{_both(_JSON, ', ')}]"
_QWEN_XML = _both(
    "<tool_call>\n<function=get_time>\n<parameter=city>\nCITY\n</parameter>\n</function>\n"
    "</tool_call>",
    "\n",
)
_GLM_CALL = "<tool_call>get_time<arg_key>city</arg_key><arg_value>CITY</arg_value></tool_call>"
_ARGS = _both('[TOOL_CALLS]get_time[ARGS]{"city": "CITY"}')
_GRANITE_3 = Family(
    "ibm-granite-granite-3.3-2B-Instruct", [*_GRANITE, "<|tool_call|>"], f"<|tool_call|>{_LIST}"
)

FAMILIES = {
    "gemma-4": Family(
        "google-gemma-4-31B-it",
        _GEMMA_4,
        _both('<|tool_call>call:get_time{city:<|"|>CITY<|"|>}<tool_call|>'),
        "<|channel>thought\nHm.\n<channel|>",
    ),
    "qwen3.5": Family("Qwen3.5-4B", [], _QWEN_XML, "Hm.\n</think>\n\n"),
    "glm-4.7": Family("GLM-4.7-Flash", _GLM, _both(_GLM_CALL), "Hm.</think>"),
    "ministral-3": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512", _MISTRAL, _ARGS, "[THINK]Hm.[/THINK]"
    ),
    "granite-3.3": _GRANITE_3._replace(thought="<think>Hm.</think><response>"),
    "granite-3.2": _GRANITE_3._replace(
        thought="Here is my thought process:\nHm.\nHere is my response:\n"
    ),
    "mistral-nemo": Family(
        "mistralai-Mistral-Nemo-Instruct-2407", _MISTRAL, f"[TOOL_CALLS]{_LIST}"
    ),
    "mistral-small-3.2": Family("Mistral-Small-3.2-24B-Instruct-2506", _MISTRAL, _ARGS),
    "qwen3-coder": Family("Qwen3-Coder", [], _QWEN_XML),
    "granite-4.0": Family("ibm-granite-granite-4.0", _GRANITE, _HERMES),
    "smollm3": Family("HuggingFaceTB-SmolLM3-3B", [], _HERMES, "<think>\nHm.\n</think>\n"),
    "qwen3": Family("Qwen-Qwen3-0.6B", [], _HERMES, "<think>\nHm.\n</think>\n\n"),
    "gemma-3": Family("gemma-3", _GEMMA_3, _HERMES),
    "gemma-2": Family("google-gemma-2-2b-it", _GEMMA_3, _HERMES),
}
