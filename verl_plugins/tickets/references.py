"""Checks the records and fields that a rubric names against the database."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import cached_property
from types import CodeType
from typing import Any

from ..sandbox import Domain, Ticket
from ..verifiers.attempt import Record, Tables
from ..verifiers.checks import ChangesCheck, StateCheck
from ..verifiers.data import as_data
from ..verifiers.guardrails import OverLimit, UnexpectedChange, WriteOutside
from ..verifiers.matching import fold, numbers_in

_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list", dict: "a mapping"}


class Doubt(str):
    """A finding that may be what the author meant, so the ticket still loads."""


class References:
    """Finds what a check or guardrail names in the database and cannot have meant.

    A tool may add tables and fields, so a new name passes if the tools' code spells it. If not, it is a fault where
    it is close to a known name, and a doubt otherwise.
    """

    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self._shared_fields: dict[str, set[str]] = {}
        self._usual_spellings: dict[str, str | None] = {}

    def findings(self, rule: object, ticket: Ticket) -> Iterator[str]:
        layers = (ticket.records, self._domain.database)
        if self._domain.backend and not any(layers):  # its records are not known until an episode starts
            return
        if isinstance(rule, StateCheck | OverLimit):
            values = rule.equals if isinstance(rule, StateCheck) else {rule.field: rule.limit}
            if getattr(rule, "may_be_created", False) or find_record(layers, rule.table, rule.id) is not None:
                yield from self._values(ticket, rule.table, rule.id, values.items())
            else:
                yield f"expects record {rule.id!r} of table {rule.table!r}, which does not exist"
        elif isinstance(rule, ChangesCheck):
            for table, records in rule.records.items():
                for key, record in records.items():
                    yield from self._values(ticket, table, key, record.items())
        elif isinstance(rule, UnexpectedChange):
            for table, allowed in rule.allowed.items():
                for key, fields in allowed.items():
                    if find_record(layers, table, key) is not None:
                        listed = [(name, value) for name, each in fields.items() for value in each]
                        yield from self._values(ticket, table, key, listed)
        elif isinstance(rule, WriteOutside):
            for table in rule.records:
                yield from self._new_name("table", table, {*ticket.records, *self._domain.database})

    def _values(self, ticket: Ticket, table: str, key: str, values: Iterable[tuple[str, object]]) -> Iterator[str]:
        layers = (ticket.records, self._domain.database)
        if not any(table in layer for layer in layers):
            yield from self._new_name("table", table, {*ticket.records, *self._domain.database})
            return
        record = find_record(layers, table, key) or {}
        for name, wanted in values:
            if isinstance(record.get(name), Decimal) and isinstance(wanted, str) and numbers_in(wanted):
                continue  # an exact amount may be written in quotes
            if name in record:
                yield from self._misfits(name, wanted, as_data(record[name]))
            else:
                yield from self._new_name(f"field of {table!r}", name, self._fields(ticket, table))

    def _misfits(self, name: str, wanted: object, held: object) -> Iterator[str]:
        kind = _KINDS.get(type(held))
        if isinstance(wanted, float) and not math.isfinite(wanted):
            yield f"expects {wanted} in {name!r}, which nothing equals"
        elif isinstance(wanted, dict) and isinstance(held, dict):
            for key, each in wanted.items():
                if key in held:
                    yield from self._misfits(f"{name}.{key}", each, held[key])
                elif key not in self._spelt and (close := difflib.get_close_matches(key, map(str, held), 1, 0.8)):
                    yield Doubt(f"expects a new key {key!r} in {name!r}, beside {close[0]!r}")  # it may be an id
        elif kind == "text" and type(wanted) in (int, float, bool):
            yield f"expects {wanted} in {name!r}, which holds text; put it in quotes"
        elif kind and wanted is not None and held != "" and _KINDS.get(type(wanted)) != kind:
            yield f"expects {wanted!r:.40} in {name!r}, which holds {kind}"
        elif isinstance(wanted, str) and fold(wanted) != fold(str(held)) and (usual := self._usual(fold(wanted))):
            yield Doubt(f"expects {wanted!r} in {name!r}, and the tools spell it {usual!r}")

    def _usual(self, value: str) -> str | None:
        """A word of the tools' own that this value nearly is."""
        if value not in self._usual_spellings and " " not in value:
            close = difflib.get_close_matches(value, map(fold, self._spelt), 1, 0.85)
            self._usual_spellings[value] = next((each for each in close if each != value), None)
        return self._usual_spellings.get(value)

    def _new_name(self, what: str, name: str, known: set[str]) -> Iterator[str]:
        if name in known or name in self._spelt:
            return
        cutoff = 0.85 if "_" in name else 0.7  # created_at and cancelled_at are alike without a mistake
        close = difflib.get_close_matches(name.lower(), map(str, known), 1, cutoff)
        if close := close or difflib.get_close_matches(name.lower(), self._spelt, 1, max(cutoff, 0.8)):
            yield f"names {name!r}, which is no {what}; write {close[0]!r}, or declare it in records if a tool adds it"
        else:
            yield Doubt(f"names {name!r}, which is no {what} unless a tool adds it")

    def _fields(self, ticket: Ticket, table: str) -> set[str]:
        if table not in self._shared_fields:
            self._shared_fields[table] = set().union(*self._domain.database.get(table, {}).values())
        return self._shared_fields[table].union(*ticket.records.get(table, {}).values())

    @cached_property
    def _spelt(self) -> set[str]:
        seen: set[CodeType] = set()
        texts = (text for tool in self._domain.defined_tools.values() for text in _texts_in(tool.function, seen))
        return {text for text in texts if text.isidentifier()}


def find_record(layers: Iterable[Tables], table: str, key: str) -> Record | None:
    return next((layer[table][key] for layer in layers if key in layer.get(table, ())), None)


def _texts_in(function: Callable[..., object], seen: set[CodeType]) -> Iterator[str]:
    """The string constants and keyword names of a function, and of those in its own package that it calls."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function) or function.__code__ in seen:
        return
    seen.add(function.__code__)
    constants: list[Any] = [function.__code__]
    while constants:
        if isinstance(each := constants.pop(), str):
            yield each
        elif isinstance(each, tuple | frozenset):
            constants += each
        elif isinstance(each, CodeType):
            constants += each.co_consts
            for used in map(function.__globals__.get, each.co_names):
                if inspect.isfunction(used) and _package(used) == _package(function):
                    yield from _texts_in(used, seen)


def _package(function: Callable[..., object]) -> str:
    return str(function.__module__).rpartition(".")[0]
