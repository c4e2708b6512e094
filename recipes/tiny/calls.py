"""The `compact` call format, which a model of half a million parameters can learn."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

from verl_plugins.sandbox.tools import ToolSchema
from verl_plugins.verifiers import Call


class CompactFormat:
    """`<call> name value value </call>`, in the order of the tool's parameters. A list or a mapping is JSON."""

    opening, closing = "<call>", "</call>"

    def __init__(self, schemas: Sequence[ToolSchema] = ()) -> None:
        self._parameters = {each["function"]["name"]: each["function"]["parameters"]["properties"] for each in schemas}

    def for_tools(self, schemas: Sequence[ToolSchema]) -> Self:
        return type(self)(schemas)

    def write(self, call: Call) -> str:
        return " ".join(["", call.name, *map(_word, call.arguments.values()), ""])

    def read(self, body: str) -> Call:
        name, arguments = read_compact(body, self._parameters)
        for key, schema in self._parameters.get(name, {}).items():
            if key in arguments and _holds_json(schema):
                with suppress(ValueError, RecursionError):  # it stays text, for the tool to refuse
                    arguments[key] = json.loads(str(arguments[key]))
        return Call(name=name, arguments=arguments)


def read_compact(body: str, parameters: Mapping[str, Sequence[str]]) -> tuple[str, dict[str, object]]:
    """The last parameter takes the remaining words."""
    name, _, rest = body.strip().partition(" ")
    names = parameters.get(name) or ["unexpected"]
    return name, dict(zip(names, rest.split(maxsplit=len(names) - 1), strict=False))


def _word(value: object) -> str:
    if not isinstance(value, list | dict):
        return str(value)
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace(" ", "\\u0020")


def _holds_json(schema: Mapping[str, object]) -> bool:
    options = schema.get("anyOf")
    if isinstance(options, list):
        return any(map(_holds_json, options))
    return schema.get("type") in ("array", "object") or "$ref" in schema
