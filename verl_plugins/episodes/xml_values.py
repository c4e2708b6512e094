"""Gives the values of an XML-like call the types of their parameters."""

import ast
import json
from collections.abc import Mapping
from typing import Any

_JSON_TYPES = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"}}


def typed_arguments(written: dict[str, str], schema: Mapping[str, Any]) -> dict[str, object]:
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
    if isinstance(schema.get("type"), list):
        return [{**schema, "type": each} for each in schema["type"]]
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
