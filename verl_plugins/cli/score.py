"""`ballast score`"""

import asyncio
import json
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from ..config import plain
from ..episodes.replay import replay
from ..errors import BadInput, Outage
from ..files import read_jsonl
from ..notices import unscored_assertions
from ..run.notices import warn
from ..sandbox import Ticket
from ..tickets import SPLIT, find_generated, fixed_tickets, load_tickets
from ..verifiers import Verdict
from ..verifiers.attempt import Tables
from .output import print_table, printable
from .recipe import Recipe, load_recipe

Calls = list[tuple[str, object]]


def run(args: Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    find = ticket_finder(recipe, args.tickets)
    episodes = [_episode(place, row, find) for place, row in read_jsonl(args.episodes)]
    if not episodes:
        raise BadInput(f"{args.episodes}: holds no episodes")
    tickets = {ticket.id: ticket for ticket, _ in episodes}
    if notice := unscored_assertions(tickets.values(), recipe.config.get("verifier")):
        warn(printable(notice))
    lines = asyncio.run(_score(recipe, episodes))
    if args.json:
        print("\n".join(map(json.dumps, lines)))
    else:
        print_table(("task", "reward", "calls ok", "why"), map(_summary, lines))


def ticket_finder(recipe: Recipe, file: str | None) -> Callable[[str], Ticket | None]:
    domain, settings = recipe.domain, recipe.settings.tickets
    named = [file] if file else [plain(recipe.config.data[key]) for key in ("train_files", "val_files")]
    sources = [source for each in named for source in ([each] if isinstance(each, str) else each)]
    known = {ticket.id: ticket for ticket in fixed_tickets(domain, settings) or ()}
    for source in (source for source in sources if not source.startswith(SPLIT)):
        known |= {ticket.id: ticket for ticket in load_tickets(source, domain, settings)}
    return cache(lambda task_id: known.get(task_id) or find_generated(domain, task_id))


def _episode(place: str, row: Mapping[str, object], find: Callable[[str], Ticket | None]) -> tuple[Ticket, Calls]:
    calls = row.get("calls")
    if "task_id" not in row or not isinstance(calls, list):
        raise BadInput(f"{place}: a line needs a task_id and a list of calls")
    if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise BadInput(f"{place}: each call must be an object with a name")
    if (ticket := find(str(row["task_id"]))) is None:
        raise BadInput(f"{place}: no ticket has the id {row['task_id']!r}; name its file with --tickets")
    return ticket, [(call["name"], _arguments(call.get("arguments", {}))) for call in calls]


def _arguments(given: object) -> object:
    """OpenAI-style logs hold the arguments as a JSON string. One that does not parse is the policy's mistake."""
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return given


async def _score(recipe: Recipe, episodes: list[tuple[Ticket, Calls]]) -> list[dict[str, object]]:
    verifier, lines = recipe.verifier(), []
    try:
        for ticket, calls in episodes:
            changed: Tables = {}
            try:
                attempt = await replay(recipe.domain, ticket, calls, recipe.settings.episode.tool_timeout_s)
                verdict, ok = await verifier.verify(attempt), [logged.ok for logged in attempt.log]
                for (table, key), fields in attempt.changed_fields().items():
                    changed.setdefault(table, {})[key] = fields
            except Outage as outage:
                verdict, ok = Verdict.unscorable(str(outage)), [False] * len(calls)
            lines.append(
                {"task_id": ticket.id, "reward": verdict.reward, "ok": ok, **vars(verdict), "changed": changed}
            )
            lines[-1] |= {
                name: verdict.checks[name] for name in recipe.domain.headline_checks if name in verdict.checks
            }
    finally:
        verifier.close()
    return lines


def _summary(line: dict[str, Any]) -> tuple[str, ...]:
    failed = [f"not {name}" for name, passed in line["checks"].items() if not passed]
    why = line["error"] or ", ".join(line["guardrails"] or failed) or "solved"
    reward = "-" if line["reward"] is None else f"{line['reward']:.2f}"
    return line["task_id"], reward, f"{sum(line['ok'])}/{len(line['ok'])}", why
