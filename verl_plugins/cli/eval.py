"""`ballast eval`"""

import asyncio
import contextlib
import json
import sys
from argparse import Namespace
from collections import Counter
from typing import Any, Protocol

from tqdm import tqdm

from ..config import plain
from ..episodes.record import Episode
from ..errors import BadInput
from ..evaluation import require_scorable, summarise
from ..run.saved import SavedEpisodes, digest
from ..sandbox import Ticket
from ..tickets import SPLIT, fixed_tickets, load_tickets
from ..tickets.rows import read_row_tickets
from ..verifiers import Attempt, Verdict
from .output import print_table, printable
from .recipe import Recipe, load_recipe

SERVED_AT_ONCE = 16


class Policy(Protocol):
    """Whatever can work a ticket."""

    async def play(self, ticket: Ticket, sample: int = 0) -> tuple[Episode, Attempt]: ...


def run(args: Namespace) -> None:
    if args.url and "=" in (args.model or ""):  # with no model to name, argparse takes the first override for one
        args.model, args.overrides = None, [args.model, *args.overrides]
    if bool(args.url) != bool(args.served_model) or bool(args.url) == bool(args.model):
        raise BadInput("name either a model or a run, or both --url and --model")
    recipe = load_recipe(args.recipe, args.overrides, with_verl=True)
    tickets = _tickets(recipe, args)
    runnable = [ticket for ticket in tickets if not recipe.domain.missing_tools(ticket)]
    lacking = Counter((t.kind, ", ".join(tools)) for t in tickets if (tools := recipe.domain.missing_tools(t)))
    if not runnable:
        raise BadInput(f"every ticket in {args.tickets} needs a tool that is missing")
    saved = SavedEpisodes(args.save, _setup(recipe, args))
    with contextlib.redirect_stdout(sys.stderr):  # libraries print, and stdout is the result
        waiting = [(each, n) for each in runnable for n in range(args.samples) if not saved.has(each, n)]
        if waiting:
            asyncio.run(_roll_out(recipe, _policy(recipe, args), waiting, saved, args.concurrency))
    lines = {each.id: [saved.lines[each.id, n] for n in range(args.samples)] for each in runnable}
    results = [(each.kind, [line.verdict for line in lines[each.id]]) for each in runnable]
    require_scorable(results, recipe.settings.scoring.max_unscorable)
    report = summarise(results, args.samples, recipe.settings.scoring.success)
    report["tokens"] = sum((Counter(line.tokens) for each in lines.values() for line in each), Counter[str]())
    report["missing_tool"] = [{"kind": kind, "tools": tools, "tickets": n} for (kind, tools), n in lacking.items()]
    if args.json:
        print(json.dumps(report))
    else:
        _print(report)


def default_tickets(recipe: Recipe) -> str:
    fixed = fixed_tickets(recipe.domain, recipe.settings.tickets)
    has_test = fixed is None or any(ticket.split == "test" for ticket in fixed)
    return f"{SPLIT}{'test' if has_test else 'shadow'}"


def _tickets(recipe: Recipe, args: Namespace) -> list[Ticket]:
    if not recipe.has_tickets:
        return read_row_tickets(args.tickets or plain(recipe.config.data.val_files), recipe.config.data.prompt_key)
    args.tickets = args.tickets or default_tickets(recipe)
    return load_tickets(args.tickets, recipe.domain, recipe.settings.tickets)


def _setup(recipe: Recipe, args: Namespace) -> dict[str, object]:
    """What two evaluations must share to be one."""
    model, settings = args.served_model, recipe.settings
    if not model:
        from ..sampling.models import locate  # a run stands for its newest checkpoint, which changes

        model = locate(recipe.config.actor_rollout_ref.model.path if args.model == "start" else args.model)
    rules = [plain(recipe.config.get("verifier")), settings.scoring.success, settings.episode.model_dump()]
    return {"model": model, "temperature": args.temperature, "seed": args.seed, "rules": digest(rules)}


def _policy(recipe: Recipe, args: Namespace) -> Policy:
    if args.url:
        from .served import ServedPolicy

        args.concurrency = args.concurrency or SERVED_AT_ONCE
        return ServedPolicy(recipe, args)
    from .policy import LocalPolicy  # it imports torch

    return LocalPolicy(recipe, args.model, args.temperature, args.seed)


async def _roll_out(
    recipe: Recipe, policy: Policy, waiting: list[tuple[Ticket, int]], saved: SavedEpisodes, at_once: int | None
) -> None:
    progress = tqdm(total=len(waiting), desc="Evaluating", delay=2, mininterval=1, smoothing=0)
    queue, tokens = iter(waiting), Counter[str]()

    async def play() -> None:
        for ticket, sample in queue:
            episode, attempt = await policy.play(ticket, sample)
            verdict = Verdict.unscorable(episode.outage) if episode.outage else await verifier.verify(attempt)
            tokens.update(saved.add(ticket, sample, episode, verdict, recipe.settings.scoring.success).tokens)
            progress.set_postfix(tokens, refresh=False)
            progress.update()

    at_once = at_once or (SERVED_AT_ONCE if recipe.domain.backend else len(waiting))  # each may hold a server
    with progress, contextlib.closing(recipe.verifier()) as verifier:
        await asyncio.gather(*(play() for _ in range(at_once)))


def _print(report: dict[str, Any]) -> None:
    names = list(report["intervals"])

    def cell(figures: dict[str, Any], name: str) -> str:
        return "{:.2f} ({:.2f}-{:.2f})".format(figures[name], *figures["intervals"][name]) if name in figures else "-"

    rows = [*report["kinds"].items(), ("all", report)]
    print_table(("kind", "tickets", *names), [(kind, f["tickets"], *(cell(f, n) for n in names)) for kind, f in rows])
    print(f"Brackets hold 95% intervals. Unscorable rollouts, left out: {report['unscorable']}.")
    print("Tokens: " + (", ".join(f"{count:,} {name}" for name, count in report["tokens"].items()) or "not told") + ".")
    if reasons := report["reasons"]:
        commonest = ", ".join(f"{name} ({count})" for name, count in list(reasons.items())[:5])
        print(printable(f"Commonest reasons for a failure: {commonest}."))
    for entry in report["missing_tool"]:
        print(printable(f"Not run: {entry['tickets']} {entry['kind']} tickets need the tool {entry['tools']}."))
