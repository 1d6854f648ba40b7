"""The APIs that an audit can speak. Probes write chat completions, and these translate."""

from partywall.audit.wire_formats.anthropic_format import AnthropicFormat
from partywall.audit.wire_formats.openai_format import OpenAiFormat
from partywall.audit.wire_formats.wire_format import WireFormat
from partywall.audit.wire_formats.workers_ai_format import WorkersAiFormat

WIRE_FORMATS: dict[str, type[WireFormat]] = {
    one.name: one for one in (OpenAiFormat, AnthropicFormat, WorkersAiFormat)
}
