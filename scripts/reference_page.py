"""Prints docs/reference.md: the settings from their docstrings, the commands from their help, and the metrics."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import typer
from pydantic import BaseModel

from verl_plugins.cli.main import app
from verl_plugins.settings import Settings

INTRODUCTION = """# Reference

This page lists every [command](#commands), [setting](#settings) and [metric](#metrics). `make docs` writes it
from the code."""

ABOUT_COMMANDS = """## Commands

Every command prints JSON with `--json`, and exits 2 on bad input. `--recipe` takes a recipe's name or your
own YAML file, and `key=value` arguments override its settings."""

ABOUT_SETTINGS = """## Settings

The settings are the `ballast` section of verl's config. Override one on the command line, as in
`ballast.kl.target=0.2`. A misspelt key is an error. A recipe may have other defaults, which `--cfg job`
prints."""

ABOUT_METRICS = """## Metrics

These come beside verl's own. Outcomes cover all of a step's rollouts of whole tasks, whether or not their
groups trained."""

BALLAST_METRICS = {
    "reward, success, episodes": (
        "The mean reward, the success rate and the number of scored rollouts. Add `/KIND` for one kind."
    ),
    "transfer_rate, false_reply_rate": (
        "The share of episodes with a transfer, or a false claim in words. A verifier's other metrics appear alike."
    ),
    "unread_rate": (
        "The share of episodes that a judge could not read for consent and claims, so that the rules decided."
    ),
    "guardrail/NAME": "The share of episodes that tripped it.",
    "shadow/...": "The outcomes above, and `unscorable`, on the shadow set.",
    "shadow/gap": "Training reward minus shadow reward, compared kind by kind.",
    "path_rate, group_std, groups/KIND": (
        "The share of groups with a positive reward, their mean std, and their number."
    ),
    "action_entropy, top_tool/NAME, tools": (
        "The entropy over the tools called, the commonest tool's share, and the number of tools."
    ),
    "unknown_tool/KIND/NAME, missing_tool/KIND/NAME": (
        "The groups that called a tool that does not exist, and the share of tasks that wait for one."
    ),
    "route/ROUTE, trained_groups, reviews, stale_groups": (
        "The step's groups by route, and those that trained, were reviews or were too old."
    ),
    "tasks/STATUS, stage/KIND": "The tasks in each status, and the furthest open stage, from 0.",
    "router/avoidable_rollouts, router/untaught_rollouts": (
        "With `observe_only`, the rollouts that the router would not have drawn, or not have trained on."
    ),
    "rollouts, unscorable, masked_rollouts, replayed": (
        "All rollouts, those with no reward, those masked whole, and the stored successes that trained."
    ),
    "rollout_tokens, prefill_tokens, shared_tokens": (
        "The tokens that were generated, that missed the prefix cache, and that a group shared."
    ),
    "episode_tokens, trained_tokens, trained_calls": (
        "All tokens of the step's episodes, those of the trained ones, and their tool calls."
    ),
    "reused_groups, reused_tokens, reused_weight": (
        "The groups of earlier steps that trained again, all their tokens, and their mean importance weight."
    ),
    "bad_calls, truncated_results, cut_thoughts": (
        "The malformed or unknown calls, and the tool results and thinking blocks that were cut."
    ),
    "cut_off, ended_early": (
        "The episodes that reached a limit on turns or tokens, and those that `ballast.rollout` ended."
    ),
    "beta, kl": "The beta that the step used, and the KL to the reference for each trained token.",
    "tis/truncated, tis/ess": "The share of importance weights at the cap, and the effective sample size as a share.",
    "queued_rows": "The rows in verl's queue when the batch was full.",
}
OTHER_METRICS = {
    "actor/distinct_tokens": "With shared prefixes, the tokens that an update computed on one rank.",
    "timing_s/routing, timing_s/monitors": (
        "The seconds spent on routing, within `timing_s/gen`, and on monitors and logs."
    ),
}


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(headers)} |", "|" + "---|" * len(headers)]
    lines += [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(lines)


def command_sections() -> Iterator[str]:
    """Yields a heading, the help and a list of options for each command."""
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        yield f"### `ballast {name}`"
        yield " ".join(command.help.split())
        items = [describe_parameter(parameter) for parameter in command.params if not is_common(parameter)]
        if items:
            yield "\n".join(items)


def is_common(parameter: Any) -> bool:
    """The introduction to the commands describes these."""
    return "--json" in parameter.opts or parameter.name == "overrides"


def describe_parameter(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        names = [(parameter.metavar or parameter.name).upper()]
    else:
        names = parameter.opts
    item = "- " + ", ".join(f"`{name}`" for name in names)
    if "--recipe" in parameter.opts and parameter.required:
        return f"{item} is required."
    item += f": {parameter.help}" if parameter.help else ""
    if parameter.default is not None and parameter.default is not False:
        item += f" The default is `{parameter.default}`."
    return item


def field_docstrings(section: type[BaseModel]) -> dict[str, str]:
    """Returns the string that follows each field in the class's source, on one line."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for field, following in itertools.pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
            docstrings[ast.unparse(field.target)] = " ".join(ast.literal_eval(following.value).split())
    return docstrings


def settings_sections(key: str, section: BaseModel) -> Iterator[str]:
    """Yields a heading, the docstring and a table for this section, and then for each section inside it."""
    docstrings = field_docstrings(type(section))
    inner = {name: value for name, value in section if isinstance(value, BaseModel)}
    rows = [(f"`{name}`", f"`{json.dumps(value)}`", docstrings[name]) for name, value in section if name not in inner]
    yield f"### `{key}`"
    yield str(section.__doc__)
    yield table(("key", "default", "effect"), rows)
    for name, value in inner.items():
        yield from settings_sections(f"{key}.{name}", value)


def metrics_table(header: str, metrics: dict[str, str]) -> str:
    rows = []
    for names, meaning in metrics.items():
        rows.append((", ".join(f"`{name}`" for name in names.split(", ")), meaning))
    return table((header, "meaning"), rows)


def page() -> str:
    paragraphs = [
        INTRODUCTION,
        ABOUT_COMMANDS,
        *command_sections(),
        ABOUT_SETTINGS,
        *settings_sections("ballast", Settings()),
        ABOUT_METRICS,
        metrics_table("under `ballast/`", BALLAST_METRICS),
        metrics_table("elsewhere", OTHER_METRICS),
    ]
    return "\n\n".join(paragraphs)


if __name__ == "__main__":
    print(page())
