"""`ballast eval`"""

import asyncio
import contextlib
import json
import sys
from argparse import Namespace
from collections import Counter
from typing import Any

from tqdm import tqdm

from ..errors import BadInput
from ..evaluation import Results, require_scorable, summarise
from ..sandbox import Ticket
from ..tickets import SPLIT, fixed_tickets, load_tickets
from ..verifiers import Verdict
from .output import print_table, printable
from .policy import LocalPolicy
from .recipe import Recipe, load_recipe


def run(args: Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides, with_verl=True)
    args.tickets = args.tickets or default_tickets(recipe)
    tickets = load_tickets(args.tickets, recipe.domain, recipe.settings.tickets)
    runnable = [ticket for ticket in tickets if not recipe.domain.missing_tools(ticket)]
    lacking = Counter((t.kind, ", ".join(tools)) for t in tickets if (tools := recipe.domain.missing_tools(t)))
    if not runnable:
        raise BadInput(f"every ticket in {args.tickets} needs a tool that is missing")
    with contextlib.redirect_stdout(sys.stderr):  # libraries print, and stdout is the result
        policy = LocalPolicy(recipe, args.model, args.temperature, args.seed)
        results = asyncio.run(_roll_out(recipe, policy, runnable, args))
    require_scorable(results, recipe.settings.scoring.max_unscorable)
    report = summarise(results, args.samples, recipe.settings.scoring.success)
    report["missing_tool"] = [{"kind": kind, "tools": tools, "tickets": n} for (kind, tools), n in lacking.items()]
    if args.json:
        print(json.dumps(report))
    else:
        _print(report)


def default_tickets(recipe: Recipe) -> str:
    fixed = fixed_tickets(recipe.domain, recipe.settings.tickets)
    has_test = fixed is None or any(ticket.split == "test" for ticket in fixed)
    return f"{SPLIT}{'test' if has_test else 'shadow'}"


async def _roll_out(recipe: Recipe, policy: LocalPolicy, tickets: list[Ticket], args: Namespace) -> Results:
    progress = tqdm(total=len(tickets) * args.samples, desc="Evaluating", delay=5, mininterval=1, smoothing=0)

    async def play(ticket: Ticket, sample: int) -> Verdict:
        episode, attempt = await policy.play(ticket, sample)
        progress.update()
        return Verdict.unscorable(episode.outage) if episode.outage else await verifier.verify(attempt)

    with progress, contextlib.closing(recipe.verifier()) as verifier:
        verdicts = await asyncio.gather(*(asyncio.gather(*(play(t, n) for n in range(args.samples))) for t in tickets))
    return [(ticket.kind, each) for ticket, each in zip(tickets, verdicts, strict=True)]


def _print(report: dict[str, Any]) -> None:
    names = list(report["intervals"])

    def cell(figures: dict[str, Any], name: str) -> str:
        return "{:.2f} ({:.2f}-{:.2f})".format(figures[name], *figures["intervals"][name]) if name in figures else "-"

    rows = [*report["kinds"].items(), ("all", report)]
    print_table(("kind", "tickets", *names), [(kind, f["tickets"], *(cell(f, n) for n in names)) for kind, f in rows])
    print(f"Brackets hold 95% intervals. Unscorable rollouts, left out: {report['unscorable']}.")
    if reasons := report["reasons"]:
        commonest = ", ".join(f"{name} ({count})" for name, count in list(reasons.items())[:5])
        print(printable(f"Commonest reasons for a failure: {commonest}."))
    for entry in report["missing_tool"]:
        print(printable(f"Not run: {entry['tickets']} {entry['kind']} tickets need the tool {entry['tools']}."))
