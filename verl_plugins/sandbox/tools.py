"""Tools: typed Python functions whose first parameter is the episode's State."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from ..errors import ToolError, describe
from ..verifiers.data import as_data

ToolSchema = Mapping[str, Any]  # OpenAI's: {"type": "function", "function": {"name", "description", "parameters"}}


class _WithoutTitles(GenerateJsonSchema):
    """Titles repeat the names, and every prompt would pay for them."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


@dataclass(frozen=True)
class Tool:
    function: Callable[..., object]
    ends_episode: bool = False
    may_block: bool = True
    event: str | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def schema(self) -> ToolSchema:
        """The OpenAI function schema, from the signature and the docstring."""
        generated = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        parameters = {"type": "object", "properties": generated["properties"], "required": [], **generated}
        del parameters["title"], parameters["additionalProperties"]
        description = " ".join((inspect.getdoc(self.function) or "").split())
        return {
            "type": "function",
            "function": {"name": self.name, "description": description, "parameters": parameters},
        }

    def validate(self, arguments: object) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments as the function takes them, and as JSON for the log."""
        if not isinstance(arguments, dict):
            raise ToolError("arguments must be an object of named values")
        try:
            parsed = self._arguments.model_validate(arguments)
        except ValidationError as error:
            raise ToolError(f"bad arguments: {describe(error)}") from None
        return dict(parsed), as_data(parsed.model_dump())

    @cached_property
    def _arguments(self) -> type[BaseModel]:
        hints = typing.get_type_hints(self.function, include_extras=True)
        fields: dict[str, Any] = {}
        for parameter in list(inspect.signature(self.function).parameters.values())[1:]:
            if parameter.name not in hints:
                raise TypeError(f"tool {self.name}: parameter {parameter.name!r} needs a type annotation")
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[parameter.name] = (hints[parameter.name], default)
        config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)
        return create_model(self.name, __config__=config, **fields)


def tool(
    *, ends_episode: bool = False, may_block: bool = True, event: str | None = None
) -> Callable[[Callable[..., object]], Tool]:
    """Options for a tool; a plain function needs no decorator.

    `may_block=False` promises that it returns at once, which saves the thread that enforces its deadline.
    `event` is logged when the call succeeds, for checks and guardrails; "{result}" in it stands for the result.
    """
    return lambda function: Tool(function, ends_episode, may_block, event)
