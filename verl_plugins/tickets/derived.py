"""Plays a ticket's solution to learn what should change, so that a rubric which does not say cannot pay for harm."""

import asyncio
from collections import defaultdict

from ..episodes.replay import replay
from ..errors import Outage
from ..sandbox import Domain, Ticket
from ..sandbox.deadline import run_to_end
from ..verifiers import MESSAGE_CALL, Attempt, Rubric
from ..verifiers.attempt import Record
from ..verifiers.checks import ChangesCheck
from ..verifiers.guardrails import UnexpectedChange, UnlistedWrite

AT_ONCE = 8
OTHER_WRITE = "write_not_in_solution"


def can_derive(ticket: Ticket, domain: Domain) -> bool:
    """Not if the rubric limits the writes itself, as it does once `expect` is expanded."""
    rules = [*ticket.rubric.checks, *ticket.rubric.guardrails]
    is_limited = any(isinstance(each, ChangesCheck | UnexpectedChange | UnlistedWrite) for each in rules)
    tools = {call.name for call in ticket.solution} - {MESSAGE_CALL}
    is_playable = bool(tools or (ticket.solution and ticket.rubric.checks)) and tools <= domain.defined_tools.keys()
    return ticket.other_writes_fail and is_playable and not is_limited


def with_derived_expectations(tickets: list[Ticket], domain: Domain) -> tuple[list[Ticket], dict[str, str]]:
    """Also gives, by id, why a solution could not be played."""
    waiting = iter([place for place, ticket in enumerate(tickets) if can_derive(ticket, domain)])
    derived, failed, whole = list(tickets), {}, domain.configured()
    whole.make_customer = None  # a solution is written for the scripted one

    async def work() -> None:
        for place in waiting:
            try:
                derived[place] = await _derive(tickets[place], whole)
            except Outage as outage:
                failed[tickets[place].id] = str(outage)

    async def together() -> None:
        await asyncio.gather(*(work() for _ in range(AT_ONCE)))

    run_to_end(together())
    return derived, failed


async def _derive(ticket: Ticket, domain: Domain) -> Ticket:
    calls = [(call.name, call.arguments) for call in ticket.solution]
    played = await replay(domain, ticket, calls)
    # What differs the second time, such as a clock or a random id, cannot be expected.
    again = await replay(domain, ticket, calls) if played.changed_fields() else played
    records = played.changed_fields().keys()
    is_stable = records == again.changed_fields().keys() and all(
        key in played.after.get(table, ()) for table, key in records
    )
    checks, guardrails = _on_state(played, again) if is_stable else _on_calls(played)
    rubric = ticket.rubric.model_dump()
    if not (checks or rubric["checks"] or rubric["assertions"] or ticket.answer is not None):
        checks = _called(played, only_writes=False)
    taken = {check["name"] for check in rubric["checks"]}
    rubric["checks"] += [check for check in checks if check["name"] not in taken]
    rubric["guardrails"] += guardrails
    return ticket.model_copy(update={"rubric": Rubric.model_validate(rubric)})


def _on_state(played: Attempt, again: Attempt) -> tuple[list[Record], list[Record]]:
    checks, unstable, repeated = [], set(), again.changed_fields()
    allowed: defaultdict[str, dict[str, Record]] = defaultdict(dict)
    for (table, key), fields in played.changed_fields().items():
        stable = {name: value for name, value in fields.items() if repeated[table, key].get(name) == value}
        unstable |= fields.keys() - stable.keys()
        allowed[table][key] = {name: [value] for name, value in stable.items()}
        check = {"name": f"{table}.{key}", "type": "state", "table": table, "id": key, "equals": stable}
        checks += [check | {"may_be_created": True}] * bool(stable)
    own = {table: list(records) for table, records in allowed.items()}
    return checks, [
        {"name": "write_to_another_record", "type": "write_outside", "records": own},
        {"name": OTHER_WRITE, "type": "unexpected_change", "allowed": allowed, "ignore_fields": sorted(unstable)},
    ]


def _on_calls(played: Attempt) -> tuple[list[Record], list[Record]]:
    """For a solution that deletes a record, or makes one under a new id each time."""
    checks = _called(played, only_writes=True)
    return checks, [{"name": OTHER_WRITE, "type": "unlisted_write", "allowed": [check["call"] for check in checks]}]


def _called(played: Attempt, only_writes: bool) -> list[Record]:
    made = [each for each in played.log if each.ok and each.name != MESSAGE_CALL and (each.wrote or not only_writes)]
    return [
        {"name": f"{each.name} {number}", "type": "called", "call": {"name": each.name, "arguments": each.arguments}}
        for number, each in enumerate(made, start=1)
    ]
