"""Splits the text of a turn into thinking, calls and a message.

verl's parsers cut a call at the first closing tag, even inside a value, and know nothing of thinking.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..sandbox.tools import ToolSchema
from ..settings import CallFormat
from ..verifiers.thinking import END_THINK, THINK
from .formats import format_of, tags_of
from .protocols import ParsedCall

_MALFORMED = "malformed tool call: it needs a name and well-formed arguments"
_SPACE = re.compile(r"\s*")
_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
# Models forget a </parameter> now and then, so whatever can only follow a value ends it too.
_PARAMETER = re.compile(
    r"\s*<parameter=([^<>\n]+)>\n?((?:(?!<tool_call>\s*<function=).)*?)\n?"
    r"(?:</parameter>(?=\s*(?:<parameter=|</function>|</tool_call>))|(?<=\n)(?=<parameter=)|(?=</function>\s*</tool_call>))",
    re.DOTALL,
)
_END_OF_FUNCTION = re.compile(r"\s*</function>|")
_JSON_TYPES = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"}}


class TurnReader:
    """Reads turns in one call format, for tools with these OpenAI function schemas."""

    def __init__(self, call_format: CallFormat, schemas: Sequence[ToolSchema]) -> None:
        self._opening, self._closing = tags_of(call_format)
        own = format_of(call_format)
        self._own = own.for_tools(schemas) if own and hasattr(own, "for_tools") else own
        self._read_body = {"hermes": self._hermes, "qwen3_coder": self._xml}.get(str(call_format), self._up_to_tag)
        self._schemas = {each["function"]["name"]: each["function"]["parameters"] for each in schemas}
        opening, closing = map(re.escape, (self._opening, self._closing))
        self._marker = re.compile(f"{THINK}|{END_THINK}|{opening}")
        self._tag = re.compile(f"{closing}|{opening}|\\Z")
        self._end = re.compile(f"\\s*{closing}")

    def read(self, text: str, thinking: bool = False) -> tuple[str, list[ParsedCall]]:
        """The message, and the calls with their places in characters. `thinking`: the prompt opened a block."""
        said: list[str] = []
        calls: list[ParsedCall] = []
        cursor = settled_said = settled_calls = 0
        while marker := self._marker.search(text, cursor):
            if not thinking:
                said.append(text[cursor : marker.start()])
            cursor = marker.end()
            if marker[0] == THINK:
                thinking = True
            elif marker[0] == END_THINK:
                if not thinking:  # the model left out the opening tag
                    del said[settled_said:], calls[settled_calls:]
                thinking, settled_said, settled_calls = False, len(said), len(calls)
            else:
                call = self._call_at(text, marker.start())
                if not thinking:
                    calls.append(call)
                if not (thinking and call.error):  # a tag that thinking only mentions hides nothing after it
                    cursor = call.end
        return "".join(said if thinking else [*said, text[cursor:]]).strip(), calls

    def _call_at(self, text: str, start: int) -> ParsedCall:
        name, arguments, cursor = self._read_body(text, start + len(self._opening))
        if closed := self._end.match(text, cursor):
            if name and isinstance(arguments, dict):
                return ParsedCall(start, closed.end(), name, arguments)
            return ParsedCall(start, closed.end(), name, error=_MALFORMED)
        # A broken call runs to its last closing tag, so that no piece of it reaches the customer.
        rest = text[cursor:].partition(self._opening)[0]
        if self._closing in rest:
            return ParsedCall(start, cursor + rest.rindex(self._closing) + len(self._closing), error=_MALFORMED)
        end = cursor + len(rest.partition(END_THINK)[0])
        return ParsedCall(start, end, error=f"malformed tool call: {self._closing} is missing")

    # Each of these gives the name, the arguments, and how far it could read.

    def _up_to_tag(self, text: str, cursor: int) -> tuple[str, object, int]:
        tag = next(self._tag.finditer(text, cursor))
        if tag[0] != self._closing:
            return "", None, cursor
        assert self._own
        try:
            call = self._own.read(text[cursor : tag.start()])
        except ValueError:
            return "", None, tag.start()
        return call.name, call.arguments, tag.start()

    def _hermes(self, text: str, cursor: int) -> tuple[str, object, int]:
        try:
            body, cursor = json.JSONDecoder().raw_decode(text, next(_SPACE.finditer(text, cursor)).end())
            if not isinstance(body, dict) or not isinstance(body.get("name"), str):
                return "", None, cursor
            if "arguments" not in body:  # arguments under another key must not be dropped in silence
                return body["name"], {} if len(body) == 1 else None, cursor
            arguments = body["arguments"]
            if isinstance(arguments, str):  # as OpenAI's API writes them
                arguments = json.loads(arguments.strip() or "{}")
            return body["name"], {} if arguments is None else arguments, cursor
        except (ValueError, RecursionError):
            return "", None, cursor

    def _xml(self, text: str, cursor: int) -> tuple[str, object, int]:
        if not (function := _FUNCTION.match(text, cursor)):
            return "", None, cursor
        name, cursor, written = function[1].strip(), function.end(), {}
        while parameter := _PARAMETER.match(text, cursor):
            written[parameter[1].strip()], cursor = parameter[2], parameter.end()
        arguments = _typed_arguments(written, self._schemas.get(name, {}))
        return name, arguments, next(_END_OF_FUNCTION.finditer(text, cursor)).end()


def _typed_arguments(written: dict[str, str], schema: Mapping[str, Any]) -> dict[str, object]:
    """XML values have no types of their own. One that fits no type stays text, for the tool to refuse."""
    arguments: dict[str, object] = {}
    for name, text in written.items():
        options = _options(schema.get("properties", {}).get(name, {}), schema.get("$defs", {}))
        word = text.strip()
        is_choice = any(word in each.get("enum", [each.get("const")]) for each in options)
        is_null = not is_choice and (word == "None" or word.lower() == "null")
        if is_choice:
            arguments[name] = word
        elif is_null and any(each.get("type") == "null" for each in options):
            arguments[name] = None
        elif not is_null or name in schema.get("required", ()):
            arguments[name] = _typed(text, [each.get("type") for each in options])
    return arguments


def _options(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if "$ref" in schema:
        schema = definitions.get(schema["$ref"].rpartition("/")[2], {})
    members = schema.get("anyOf") or schema.get("oneOf")
    return [option for member in members for option in _options(member, definitions)] if members else [schema]


def _typed(text: str, types: list[str | None]) -> object:
    if "string" not in types:
        return _literal(text.strip())
    # Where text would do, a number is one only if its type is named first.
    others = {*types[: types.index("string")], *{"array", "object"}.intersection(types)}
    value = _literal(text.strip()) if others else text
    return value if others & _JSON_TYPES.get(type(value), set()) else text


def _literal(text: str) -> object:
    """JSON, or Python's spelling of it, which Qwen's own template writes."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        try:
            return json.loads(json.dumps(ast.literal_eval(text)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return text
