"""`ballast score`"""

import asyncio
import copy
import json
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import cache
from typing import Any

from ..config import plain
from ..episodes.replay import replay
from ..errors import BadInput, Outage
from ..files import read_jsonl
from ..notices import unscored_assertions
from ..routing.group import reaches
from ..run.notices import warn
from ..sandbox import Ticket
from ..sandbox.customer import RecordedCustomer
from ..tickets import SPLIT, find_generated, fixed_tickets, load_tickets
from ..verifiers import MESSAGE_CALL, Verdict
from ..verifiers.attempt import Record, Tables
from ..verifiers.conversation import BESIDE_CALL
from ..verifiers.thinking import without_thinking
from .output import print_table, printable
from .recipe import Recipe, load_recipe

Calls = list[tuple[str, object]]
Recorded = tuple[Ticket, Calls, list[str] | None]  # with the customer's own replies, if they were logged


def run(args: Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    find = ticket_finder(recipe, args.tickets)
    episodes = [_episode(place, row, find) for place, row in read_jsonl(args.episodes)]
    if not episodes:
        raise BadInput(f"{args.episodes}: holds no episodes")
    tickets = {ticket.id: ticket for ticket, *_ in episodes}
    if notice := unscored_assertions(tickets.values(), recipe.config.get("verifier")):
        warn(printable(notice))
    lines = asyncio.run(_score(recipe, episodes))
    if args.json:
        print("\n".join(map(json.dumps, lines)))
    else:
        print_table(("task", "reward", "calls ok", "why"), map(_summary, lines))
    print(_totals(lines, recipe.settings.scoring.success), file=sys.stderr if args.json else sys.stdout)


def ticket_finder(recipe: Recipe, file: str | None) -> Callable[[str], Ticket | None]:
    domain, settings = recipe.domain, recipe.settings.tickets
    named = [file] if file else [plain(recipe.config.data[key]) for key in ("train_files", "val_files")]
    sources = [source for each in named for source in ([each] if isinstance(each, str) else each)]
    known = {ticket.id: ticket for ticket in fixed_tickets(domain, settings) or ()}
    for source in (source for source in sources if not source.startswith(SPLIT)):
        known |= {ticket.id: ticket for ticket in load_tickets(source, domain, settings)}
    return cache(lambda task_id: known.get(task_id) or find_generated(domain, task_id))


def _episode(place: str, row: Record, find: Callable[[str], Ticket | None]) -> Recorded:
    calls, replies = row.get("calls"), None
    if calls is None and "messages" in row:
        try:
            calls, replies = _from_messages(row["messages"])
        except (AttributeError, LookupError, TypeError):
            raise BadInput(f"{place}: messages must be a list of OpenAI chat messages") from None
        except ValueError as error:
            raise BadInput(f"{place}: {error}") from None
    if "task_id" not in row or not isinstance(calls, list):
        raise BadInput(f"{place}: a line needs a task_id and a list of calls or of messages")
    if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise BadInput(f"{place}: each call must be an object with a name")
    if (ticket := find(str(row["task_id"]))) is None:
        raise BadInput(f"{place}: no ticket has the id {row['task_id']!r}; name its file with --tickets")
    return ticket, [(call["name"], _arguments(call.get("arguments", {}))) for call in calls], replies


def _from_messages(messages: list[Record]) -> tuple[list[Record], list[str]]:
    """The agent's calls and messages, and the customer's reply to each message. Tools run again, so results go."""
    calls: list[Record] = []
    replies: list[str] = []
    for message in messages:
        role, content = message["role"].strip().lower(), message.get("content") or ""
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        if role == "assistant":
            made, text = [each["function"] for each in message.get("tool_calls") or ()], without_thinking(text)
            made += [message["function_call"]] if message.get("function_call") else []  # OpenAI's older form
            if text or not made:
                calls.append(
                    {"name": MESSAGE_CALL, "arguments": {"text": text} | ({BESIDE_CALL: True} if made else {})}
                )
            calls, replies = calls + made, replies + [""] * (not made)
        elif role == "user" and replies:
            replies[-1] = f"{replies[-1]} {text}".strip()
        elif role not in ("user", "system", "developer", "tool", "function"):
            raise ValueError(f"unknown role {message['role']!r:.40}")
    return calls, replies


def _arguments(given: object) -> object:
    """OpenAI-style logs hold the arguments as a JSON string. One that does not parse is the policy's mistake."""
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return given


async def _score(recipe: Recipe, episodes: list[Recorded]) -> list[dict[str, object]]:
    verifier, lines = recipe.verifier(), []
    try:
        for ticket, calls, replies in episodes:
            domain = copy.copy(recipe.domain)
            if replies is not None:
                domain.make_customer = lambda *_, said=replies: RecordedCustomer(said)
            changed: Tables = {}
            try:
                attempt = await replay(domain, ticket, calls, recipe.settings.episode.tool_timeout_s)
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


def _totals(lines: list[Record], success: float) -> str:
    rewards = [line["reward"] for line in lines if line["reward"] is not None]
    solved, count = sum(reaches(each, success) for each in rewards), max(len(rewards), 1)
    figures = f"{solved} solved ({solved / count:.0%}), mean reward {sum(rewards) / count:.2f}"
    return f"Total: {len(lines)} episodes, {figures}, {len(lines) - len(rewards)} unscorable."
