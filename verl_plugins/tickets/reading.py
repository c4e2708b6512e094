"""Reads a ticket file, and reports every bad row at once."""

import gc
import json
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import BadInput, describe
from ..sandbox import Domain, Ticket
from .columns import column_name
from .derived import can_derive, with_derived_expectations
from .formats import read_rows
from .review import NOTHING_TO_CHECK, Reviewer
from .shorthand import expand

MAX_PROBLEMS_SHOWN = 1000


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Tickets are many small objects that all stay, and the garbage collector would walk them again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collecting()
def read_tickets(path: Path, domain: Domain) -> list[Ticket]:
    problems: list[str] = []
    tickets, reviewer = [], Reviewer(domain)
    places: dict[str, str] = {}
    kinds: dict[str, str] = {}  # "Refund" and "refund" are one kind, spelt as it first was
    for place, row in read_rows(path, problems):
        try:
            ticket = _ticket(row, domain)
        except ValueError as error:
            problems.append(f"{place}: {_label(row)}{error}")
            continue
        if ticket.id in places:
            problems.append(f"{place}: duplicate id {ticket.id!r}, first at {places[ticket.id]}")
        places.setdefault(ticket.id, place)
        faults = [
            each for each in reviewer.faults(ticket) if each != NOTHING_TO_CHECK or not can_derive(ticket, domain)
        ]
        problems += [f"{place}: {_label(row)}{fault}" for fault in faults]
        spelt = kinds.setdefault(unicodedata.normalize("NFKC", ticket.kind).casefold(), ticket.kind)
        tickets.append(ticket if spelt == ticket.kind else ticket.model_copy(update={"kind": spelt}))
    if not problems:
        tickets, failed = with_derived_expectations(tickets, domain)
        problems += [
            f"{places[name]}: id {name!r}: its solution cannot be played: {cause}" for name, cause in failed.items()
        ]
    if len(problems) > MAX_PROBLEMS_SHOWN:
        problems[MAX_PROBLEMS_SHOWN:] = [f"and {len(problems) - MAX_PROBLEMS_SHOWN} more problems"]
    if problems or not tickets:
        raise BadInput("\n".join(problems) or f"{path}: holds no tickets")
    return tickets


def _ticket(row: Any, domain: Domain) -> Ticket:
    try:
        fields = expand(row, domain.database)
        _refuse_surrogates(fields)
        return Ticket.model_validate(fields)
    except ValidationError as error:
        raise ValueError(describe(error)) from None
    except (AttributeError, TypeError):
        raise ValueError("a ticket, and its customer, records, rubric and expect, must be mappings") from None


def _refuse_surrogates(fields: Mapping[str, object]) -> None:
    """JSON can escape half of a character, and no tokenizer takes one."""
    for name, value in fields.items():
        try:
            (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)).encode()
        except UnicodeEncodeError as error:
            ending = error.object[max(0, error.start - 20) : error.start + 1]
            raise ValueError(f"{name}: {ending!r} ends in half of a character, a lone surrogate; remove it") from None


def _label(row: object) -> str:
    ids = [value for name, value in row.items() if column_name(name) == "id"] if isinstance(row, dict) else []
    return f"id {str(ids[0])[:80]!r}: " if ids and ids[0] is not None else ""
