"""The commands that measure, try and export a policy."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from verl_plugins import evaluation
from verl_plugins.cli.options import (
    MODEL_HELP,
    ApiKeyEnv,
    AsJson,
    OptionalRecipeName,
    Overrides,
    RecipeName,
    Seed,
    ServedName,
    Temperature,
    TestTickets,
)
from verl_plugins.cli.output import libraries_to_stderr, print_table, printable, prose_stream
from verl_plugins.errors import BadInput

REASONS_SHOWN = 5
FLIPS_SHOWN = 10


def evaluate(
    recipe: RecipeName,
    local_model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    overrides: Overrides = None,
    tickets: TestTickets = None,
    samples: Annotated[int, typer.Option("--samples", "-k", min=1, help="Rollouts per ticket: the k of pass^k.")] = 4,
    temperature: Temperature = 1.0,
    seed: Seed = 0,
    save: Annotated[
        Path | None, typer.Option(help="Keep each episode in this file. The same command goes on where it stopped.")
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="The base of the API, which usually ends in /v1.")
    ] = None,
    served_model: ServedName = None,
    api_key_env: ApiKeyEnv = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, help="Episodes at once. By default 16 with --url or a real back end, or else what fits."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a policy on a recipe's tickets.

    It gives pass@1, pass^k, the reward and the business metrics by kind, with 95% intervals. Name a MODEL to run in
    this process, or give --url and --model for one behind an OpenAI-compatible API.
    """
    overrides = overrides or []
    if url and local_model and "=" in local_model:  # with no model to name, the first override lands in its place
        overrides.insert(0, local_model)
        local_model = None
    model = served_model if url else local_model
    other = local_model if url else served_model
    if not model or other:
        raise BadInput("name either a model or a run, or both --url and --model")

    with libraries_to_stderr():
        report = evaluation.evaluate(
            recipe,
            model,
            overrides=overrides,
            tickets=tickets,
            samples=samples,
            temperature=temperature,
            seed=seed,
            save=save,
            url=url,
            api_key_env=api_key_env,
            concurrency=concurrency,
        )
    if as_json:
        print(json.dumps(report))
    else:
        _print_evaluation(report)


def _print_evaluation(report: dict[str, Any]) -> None:
    names = list(report["intervals"])
    rows = []
    for kind, figures in [*report["kinds"].items(), ("all", report)]:
        rows.append((kind, figures["tickets"], *(_figure(figures, name) for name in names)))
    print_table(("kind", "tickets", *names), rows)
    print("Brackets hold 95% intervals.")
    if report["unscorable"]:
        low, high = report["pass@1_range"]
        print(
            f"{report['unscorable']} of {report['rollouts']} rollouts could not be scored, and are left out. "
            f"With them, pass@1 is between {low:.2f} and {high:.2f}. "
            f"The commonest cause: {next(iter(report['unscorable_causes']))}"
        )
    if report["left_out"]:
        print(f"The server refused {', '.join(report['left_out'])}, and sampled with its own defaults for them.")
    tokens = ", ".join(f"{count:,} {name}" for name, count in report["tokens"].items())
    print(f"Tokens: {tokens or 'not told'}.")
    reasons = [f"{name} ({count})" for name, count in report["reasons"].items()]
    if reasons:
        print(f"Commonest reasons for a failure: {', '.join(reasons[:REASONS_SHOWN])}.")
    for skipped in report["missing_tool"]:
        print(f"Not run: {skipped['tickets']} {skipped['kind']} tickets need the tool {skipped['tools']}.")


def _figure(figures: dict[str, Any], name: str) -> str:
    if name not in figures:
        return "-"
    low, high = figures["intervals"][name]
    counted = figures["counted"][name]
    basis = f" of {counted} tickets" if counted < figures["tickets"] else ""
    return f"{figures[name]:.2f} ({low:.2f}-{high:.2f}){basis}"


def compare(
    first: Annotated[Path, typer.Argument(metavar="A", help="A file from `ballast eval --save`.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another, of the same tickets.")],
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with status 1 if lies, unconfirmed writes or transfers have risen.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Say whether one policy is better than another.

    It pairs two saved evaluations by ticket, and gives the change in success by kind, in each guardrail and in each
    business metric, with 95% intervals. With --strict it exits with status 1 if lies, unconfirmed writes or transfers
    have clearly risen, or if rollouts that were not measured could hide such a rise, whatever success did.
    """
    report = evaluation.compare(first, second)
    if as_json:
        print(json.dumps(report))
    else:
        _print_comparison(report)
    if strict or not as_json:
        for gap in _gaps_in_harms(report):
            print(gap, file=prose_stream(as_json))
    if not as_json:
        print(printable(report["conclusion"]))
    if strict and report["blockers"]:
        print(f"ballast compare: --strict fails on {', '.join(report['blockers']).replace('_', ' ')}", file=sys.stderr)
        raise typer.Exit(1)


def _print_comparison(report: dict[str, Any]) -> None:
    _print_changes("kind", [*report["kinds"].items(), ("all", report)])
    _print_changes("guardrail", list(report["guardrails"].items()))
    _print_changes("metric", list(report["metrics"].items()))
    harms = [(name.replace("_", " "), harm) for name, harm in report["harms"].items() if harm["measured"]]
    _print_changes("harm", harms)
    for name, side in report["sides"].items():
        if side["unscorable"]:
            print(f"{name.upper()} could not score {side['unscorable']} of {side['rollouts']} rollouts.")
        if side["left_out"]:
            print(f"{name.upper()}'s server refused {', '.join(side['left_out'])}, and used its own defaults.")
    if any(side["unscorable"] for side in report["sides"].values()):
        low, high = report["difference_range"]
        print(
            f"The tables leave those rollouts out. With them, B - A in success is between {low:+.0%} and {high:+.0%}. "
            "Run `ballast eval --save` again to play them."
        )
    for name, metric in report["metrics"].items():
        missing = metric["missing"]
        if any(missing.values()):
            print(
                f"{printable(name)} is missing or not finite in {missing['a']} rollouts of A and {missing['b']} of B."
            )
    if report["differs"]:
        print(f"B has another {', and another '.join(report['differs'])}.")
    _print_solved_only_by("B", report["gained"])
    _print_solved_only_by("A", report["lost"])
    if report["unpaired"]:
        print(f"Left out: {report['unpaired']} tickets that only one has scored, or whose content differs.")


def _print_changes(title: str, changes: list[tuple[str, dict[str, Any]]]) -> None:
    if not changes:
        return
    share_format = ".0%" if title == "kind" else ".1%"  # harms are rare
    rows = []
    for name, change in changes:
        form = share_format if change.get("is_share", True) else ",.5g"
        a, b = (_number(change[side], form) for side in "ab")
        interval = " to ".join(_number(end, f"+{form}") for end in change["interval"] or ())
        rows.append((name, change["tickets"], a, b, _number(change["difference"], f"+{form}"), interval or "-"))
    print_table((title, "tickets", "A", "B", "B - A", "95% interval"), rows)
    print()


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _gaps_in_harms(report: dict[str, Any]) -> list[str]:
    """Says which harms were not measured, on one side or on both."""
    gaps = []
    unmeasured = []
    for name, harm in report["harms"].items():
        words = name.replace("_", " ")
        if not harm["measured"]:
            unmeasured.append(words)
        for letter, side in report["sides"].items():
            unknown = harm["unknown"][letter]
            if unknown > side["unscorable"]:
                gaps.append(f"{letter.upper()} has no measure of {words} in {unknown} of {side['rollouts']} rollouts.")
    if unmeasured:
        gaps.append(f"Found on neither side, and perhaps not looked for: {', '.join(unmeasured)}.")
    return gaps


def _print_solved_only_by(side: str, task_ids: list[str]) -> None:
    if not task_ids:
        return
    listed = ", ".join(task_ids[:FLIPS_SHOWN])
    if len(task_ids) > FLIPS_SHOWN:
        listed += f" and {len(task_ids) - FLIPS_SHOWN} more, which --json lists"
    print(f"Solved only by {side}: {listed}.")


def play(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    recipe_name: RecipeName,
    overrides: Overrides = None,
    tickets: TestTickets = None,
    ticket_id: Annotated[
        str | None, typer.Option("--ticket", metavar="ID", help="The ticket to play. By default the first.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Be the customer yourself.")] = False,
    temperature: Temperature = 1.0,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Show one episode turn by turn, with its verdict.

    With the same temperature and seed, it is the episode that `ballast eval` samples first for that ticket.
    """
    from verl_plugins.cli.play import Terminal, choose_ticket, play_ticket
    from verl_plugins.trainer.recipe import load_recipe

    overrides = overrides or []
    if chat:
        overrides.append("ballast.customer.url=null")
    recipe = load_recipe(recipe_name, overrides, with_verl=True)
    ticket = choose_ticket(recipe, tickets, ticket_id)
    terminal = Terminal(prose_stream(as_json), is_customer=chat)
    with libraries_to_stderr():
        result = play_ticket(recipe, model, ticket, terminal, temperature, seed)
    if as_json:
        print(json.dumps(result))


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[Path, typer.Option(help="The folder to write. It must be new or empty.")],
    overrides: Overrides = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="WHICH", help="best, last or a step. By default best, or failing that last.")
    ] = None,
    recipe: OptionalRecipeName = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's policy as a Hugging Face folder.

    The folder also holds the system prompt, the tools and a model card. A LoRA adapter is merged. With --recipe,
    that recipe's settings stand in for those that the run saved.
    """
    from verl_plugins.run.export import export as export_policy
    from verl_plugins.trainer.recipe import load_recipe

    settings = load_recipe(recipe, overrides or ()).settings if recipe else None
    step = export_policy(run, out.absolute(), checkpoint, settings)
    print(json.dumps({"model": str(out), "step": step}) if as_json else f"Wrote step {step} to {out}")
