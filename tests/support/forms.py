"""Tools and schemas whose replies are short whatever the model."""

CITY = {"type": "string", "enum": ["Oslo", "Lima"]}
PLACE = {
    "type": "object",
    "properties": {"city": CITY},
    "required": ["city"],
    "additionalProperties": False,
}
GET_TIME = {"name": "get_time", "description": "The time in a city.", "parameters": PLACE}
TOOLS = [{"type": "function", "function": GET_TIME}]
FLAT_TOOLS = [{"type": "function", **GET_TIME}]
AS_PLACE = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
ARGUMENTS = ['{"city": "Oslo"}', '{"city": "Lima"}']
ONE_CALL = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "get_time"}}}


def chained(length):
    """Long enough, it overflows the stack of whatever compiles it."""
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): PLACE}}


def _call(number, arguments):
    function = {"name": "get_time", "arguments": arguments}
    return {"id": f"call_{number}", "type": "function", "function": function}


# After an example, even the smallest model makes both calls, if it must make one.
TWO_CITIES = [
    {"role": "user", "content": "Time in Oslo and Lima?"},
    {"role": "assistant", "content": None, "tool_calls": [_call(*a) for a in enumerate(ARGUMENTS)]},
    {"role": "tool", "tool_call_id": "call_0", "content": "12:00"},
    {"role": "tool", "tool_call_id": "call_1", "content": "06:00"},
    {"role": "assistant", "content": "Noon and six."},
    {"role": "user", "content": "Time in Oslo and Lima?"},
]
