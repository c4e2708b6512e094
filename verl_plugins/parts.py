"""Builds the parts that a config names by `_target_`, and keeps their state across a resume."""

import json
from collections.abc import Mapping
from typing import Protocol, TypeVar, cast, runtime_checkable

from pydantic import JsonValue

from .errors import BadInput
from .verifiers.building import instantiate

Part = TypeVar("Part")


@runtime_checkable
class Stateful(Protocol):
    """A part with these two methods is saved with each checkpoint, as JSON."""

    def state_dict(self) -> dict[str, JsonValue]: ...

    def load_state_dict(self, state: dict[str, JsonValue]) -> None: ...


def build_part(key: str, section: Mapping[str, object], protocol: type[Part]) -> Part:
    """`key` is the section's place in the config. Its keys other than `_target_` are the class's arguments."""
    try:
        part = instantiate(section)
    except ValueError as error:
        raise BadInput(f"{key}: {error}") from error
    needed = [name for name in (*vars(protocol), *protocol.__annotations__) if not name.startswith("_")]
    if hasattr(part, "state_dict") or hasattr(part, "load_state_dict"):
        needed += ["state_dict", "load_state_dict"]
    if missing := [name for name in needed if not hasattr(part, name)]:
        raise BadInput(f"{key}: {section['_target_']} has no {missing[0]}, which this {protocol.__name__} needs")
    return cast(Part, part)


class Parts:
    """The parts of one run. A saved state goes back only to the class that saved it, in the same place."""

    def __init__(self) -> None:
        self._stateful: dict[str, Stateful] = {}

    def build(self, key: str, section: Mapping[str, object], protocol: type[Part]) -> Part:
        part = build_part(key, section, protocol)
        if isinstance(part, Stateful):
            self._stateful[f"{key} {type(part).__qualname__}"] = part
            self.state_dict()  # now, and not at the first save
        return part

    def state_dict(self) -> dict[str, dict[str, JsonValue]]:
        states = {}
        for name, part in self._stateful.items():
            try:
                states[name] = json.loads(json.dumps(part.state_dict()))
            except (TypeError, ValueError) as error:
                raise BadInput(f"{name}: state_dict() must give what JSON can hold ({error})") from None
        return states

    def load_state_dict(self, states: Mapping[str, dict[str, JsonValue]]) -> None:
        for name in self._stateful.keys() & states.keys():
            self._stateful[name].load_state_dict(states[name])
