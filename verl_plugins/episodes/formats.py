"""How tool calls are written in each call format."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Protocol

from ..parts import build_part
from ..sandbox.tools import ToolSchema
from ..settings import CallFormat
from ..verifiers import MESSAGE_CALL, Call

TAGS = dict.fromkeys(("hermes", "qwen3_coder"), ("<tool_call>", "</tool_call>"))
NAMED = {"compact": "verl_plugins.recipes.tiny.calls:CompactFormat"}


class ToolCallFormat(Protocol):
    """A way of writing calls. Ballast finds them, and their tokens, by the two tags.

    One that needs the tools' schemas has `for_tools(schemas)`, which returns the format to read with.
    """

    opening: str
    closing: str

    def write(self, call: Call) -> str:
        """What stands between the tags."""

    def read(self, body: str) -> Call:
        """The reverse. A ValueError makes it a malformed call."""


def format_of(call_format: CallFormat) -> ToolCallFormat | None:
    """None for one that `TurnReader` reads itself."""
    if not isinstance(call_format, str):
        return _built(json.dumps(call_format))
    return format_of({"_target_": NAMED[call_format]}) if call_format in NAMED else None


@cache
def _built(section: str) -> ToolCallFormat:
    return build_part("ballast.episode.call_format", json.loads(section), ToolCallFormat)


def tags_of(call_format: CallFormat) -> tuple[str, str]:
    own = format_of(call_format)
    return (own.opening, own.closing) if own else TAGS[str(call_format)]


def write_call(call: Call, call_format: CallFormat) -> str:
    """The text of a turn that makes this call."""
    if call.name == MESSAGE_CALL:
        return str(call.arguments["text"])
    if own := format_of(call_format):
        return f"{own.opening}{own.write(call)}{own.closing}"
    opening, closing = tags_of(call_format)
    if call_format == "hermes":
        body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    else:
        values = {
            name: value if isinstance(value, str) else json.dumps(value) for name, value in call.arguments.items()
        }
        parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
        body = f"<function={call.name}>\n{parameters}</function>"
    return f"{opening}\n{body}\n{closing}"


def describe_tools(schemas: Sequence[ToolSchema], call_format: CallFormat, as_signatures: bool = False) -> str:
    """For a system prompt, where the model's chat template has no place for tools."""
    example = write_call(Call(name="NAME", arguments={"PARAMETER": "VALUE"}), call_format)
    functions = [schema["function"] for schema in schemas]
    listing = "\n".join(
        _signature(each) if as_signatures else json.dumps(each, ensure_ascii=False) for each in functions
    )
    return f"Tools:\n{listing}\n\nCall a tool like this:\n{example}"


def _signature(function: Mapping[str, Any]) -> str:
    """`name(text, count: integer, choice: a|b, optional?): description`, in a third of the schema's tokens."""
    parameters = []
    for name, schema in function["parameters"]["properties"].items():
        mark = "" if name in function["parameters"]["required"] else "?"
        if "enum" in schema:
            kind = "|".join(map(str, schema["enum"]))
        elif schema.get("type") in ("string", "number", "integer", "boolean"):
            kind = schema["type"]
        else:
            kind = json.dumps(schema, ensure_ascii=False)
        note = f" ({schema['description']})" if "description" in schema and not kind.startswith("{") else ""
        parameters.append(f"{name}{mark}{'' if kind == 'string' else f': {kind}'}{note}")
    definitions = function["parameters"].get("$defs")
    where = f" $defs: {json.dumps(definitions, ensure_ascii=False)}" if definitions else ""
    return f"{function['name']}({', '.join(parameters)}): {function['description']}{where}"
