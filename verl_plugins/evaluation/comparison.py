"""Compares two saved evaluations, ticket by ticket."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from verl_plugins.errors import BadInput
from verl_plugins.evaluation.harms import compare_harms
from verl_plugins.evaluation.paired import Means, Values, change_in_amount, change_in_rate, rises_beyond_chance
from verl_plugins.run import warn
from verl_plugins.run.saved import SavedEpisode, differences, read_saved
from verl_plugins.verifiers import Verdict

SOLVED = 0.5  # a ticket counts as solved from this share of its rollouts
CHANCE_OF_A_FALL = 0.05  # shared among the kinds
_OUTCOMES = {"b": "B is better", "a": "B is worse", None: "B is not shown to differ"}


@dataclass(frozen=True)
class _Pair:
    """One ticket's episodes in each evaluation."""

    task_id: str
    kind: str
    a: list[SavedEpisode]
    b: list[SavedEpisode]

    @property
    def is_scored(self) -> bool:
        return bool(_scored(self.a) and _scored(self.b))

    @property
    def rates(self) -> Means:
        """Leaves the unscorable episodes out."""
        return Means(
            fmean(episode.success for episode in _scored(self.a)),
            fmean(episode.success for episode in _scored(self.b)),
        )

    def rates_favouring(self, side: str) -> Means:
        """Counts an unscorable episode as a success on that side, and as a failure on the other."""
        return Means(_success_rate(self.a, side == "a"), _success_rate(self.b, side == "b"))


def compare(first: str | Path, second: str | Path) -> dict[str, Any]:
    """Compares two files that `evaluate` saved, and returns what `ballast compare --json` prints.

    The first is "a", and differences are b - a. What fails to run is seldom a fair sample, so `better` names a side
    only if it would be better however the unscorable rollouts had ended. It speaks of success alone: `blockers` names
    the harms that have clearly risen or whose rise could be hidden, and `conclusion` says both in one line.
    """
    a, b = _by_ticket(Path(first)), _by_ticket(Path(second))
    pairs = []
    for task_id in sorted(a.keys() & b.keys()):
        if a[task_id][0].is_of_same_ticket(b[task_id][0]):
            pairs.append(_Pair(task_id, a[task_id][0].kind, a[task_id], b[task_id]))
    scored = [pair for pair in pairs if pair.is_scored]
    if not scored:
        raise BadInput(f"{first} and {second} have no scored ticket in common")

    setup_a, setup_b = pairs[0].a[0].setup, pairs[0].b[0].setup
    if setup_a.get("rules") != setup_b.get("rules"):
        warn("the two evaluations had different verifiers or episode settings")
    regraded = sum(pair.a[0].ticket != pair.b[0].ticket for pair in pairs)
    if regraded:
        warn(f"{regraded} tickets have the same prompt, but an earlier Ballast scored them by another rubric")

    by_kind = defaultdict(list)
    for pair in scored:
        by_kind[pair.kind].append(pair)
    lowest = change_in_rate([pair.rates_favouring("a") for pair in pairs])
    highest = change_in_rate([pair.rates_favouring("b") for pair in pairs])
    better = None
    if lowest["interval"][0] > 0:
        better = "b"
    elif highest["interval"][1] < 0:
        better = "a"
    guardrails = _compare_guardrails(scored)
    harms = compare_harms([(pair.a, pair.b) for pair in pairs])
    return {
        **change_in_rate([pair.rates for pair in scored]),
        "kinds": {kind: change_in_rate([pair.rates for pair in by_kind[kind]]) for kind in sorted(by_kind)},
        "gained": [pair.task_id for pair in scored if pair.rates.a < SOLVED <= pair.rates.b],
        "lost": [pair.task_id for pair in scored if pair.rates.b < SOLVED <= pair.rates.a],
        "unpaired": len(a.keys() | b.keys()) - len(scored),
        "sides": {
            "a": _describe_side([episode for pair in pairs for episode in pair.a]),
            "b": _describe_side([episode for pair in pairs for episode in pair.b]),
        },
        "difference_range": (lowest["difference"], highest["difference"]),
        "better": better,
        "differs": differences(setup_a, setup_b),
        "guardrails": guardrails,
        "metrics": _compare_metrics(scored),
        "harms": harms,
        "blockers": [name for name, harm in harms.items() if harm["risen"] or harm["undecided"]],
        "conclusion": _conclusion(better, harms, guardrails, _fallen_kinds(by_kind)),
    }


def _by_ticket(path: Path) -> dict[str, list[SavedEpisode]]:
    tickets = defaultdict(list)
    for episode in read_saved(path):
        tickets[episode.task_id].append(episode)
    return dict(tickets)


def _scored(episodes: list[SavedEpisode]) -> list[SavedEpisode]:
    return [episode for episode in episodes if episode.reward is not None]


def _success_rate(episodes: list[SavedEpisode], unscorable_succeeds: bool) -> float:
    return fmean(unscorable_succeeds if episode.reward is None else episode.success for episode in episodes)


def _describe_side(episodes: list[SavedEpisode]) -> dict[str, object]:
    return {
        "rollouts": len(episodes),
        "unscorable": len(episodes) - len(_scored(episodes)),
        "left_out": sorted({option for episode in episodes for option in episode.left_out}),
    }


def _fallen_kinds(by_kind: dict[str, list[_Pair]]) -> list[str]:
    """Returns the kinds that B clearly fails more often. A gain on the others can hide them in the total."""
    if len(by_kind) == 1:
        return []
    chance = CHANCE_OF_A_FALL / len(by_kind)
    return [
        kind
        for kind in sorted(by_kind)
        if rises_beyond_chance([Values(_failures(pair.a), _failures(pair.b)) for pair in by_kind[kind]], chance)
    ]


def _failures(episodes: list[SavedEpisode]) -> list[bool]:
    return [not episode.success for episode in _scored(episodes)]


def _compare_guardrails(pairs: list[_Pair]) -> dict[str, dict[str, Any]]:
    names = {name for verdict in _verdicts(pairs) for name in verdict.guardrails}
    return {name: _compare_guardrail(pairs, name) for name in sorted(names)}


def _compare_guardrail(pairs: list[_Pair], name: str) -> dict[str, Any]:
    """Returns the change in the share of scored rollouts that trip it."""
    tickets = [Values(_trips(pair.a, name), _trips(pair.b, name)) for pair in pairs]
    change = change_in_rate([ticket.means for ticket in tickets])
    return change | {"risen": change["interval"][0] > 0 or rises_beyond_chance(tickets)}


def _trips(episodes: list[SavedEpisode], guardrail: str) -> list[bool]:
    return [guardrail in episode.verdict.guardrails for episode in _scored(episodes)]


def _compare_metrics(pairs: list[_Pair]) -> dict[str, dict[str, Any]]:
    names = {name for verdict in _verdicts(pairs) for name in verdict.metrics}
    return {name: _compare_metric(pairs, name) for name in sorted(names)}


def _compare_metric(pairs: list[_Pair], name: str) -> dict[str, Any]:
    """Pairs the tickets that have a finite value on both sides, and counts the scored rollouts that have none."""
    tickets = []
    missing = {"a": 0, "b": 0}
    for pair in pairs:
        values = Values(_finite_values(pair.a, name), _finite_values(pair.b, name))
        missing["a"] += len(_scored(pair.a)) - len(values.a)
        missing["b"] += len(_scored(pair.b)) - len(values.b)
        if values.a and values.b:
            tickets.append(values.means)
    # Only its name tells that a metric is a share: amounts may all be 0, or under 1, by chance.
    is_share = name.endswith(("_rate", "_share")) and all(0 <= min(means) <= max(means) <= 1 for means in tickets)
    change = change_in_rate(tickets) if is_share else change_in_amount(tickets)
    return change | {"is_share": is_share, "missing": missing}


def _finite_values(episodes: list[SavedEpisode], metric: str) -> list[float]:
    values = [episode.verdict.metrics.get(metric, math.nan) for episode in _scored(episodes)]
    return [value for value in values if math.isfinite(value)]


def _verdicts(pairs: list[_Pair]) -> list[Verdict]:
    return [episode.verdict for pair in pairs for episode in _scored(pair.a + pair.b)]


def _conclusion(better: str | None, harms: dict[str, Any], guardrails: dict[str, Any], fallen: list[str]) -> str:
    """Says in one line how B's success compares, which kinds have fallen, and which harms have risen or may have."""
    risen = [name.replace("_", " ") for name, harm in harms.items() if harm["risen"]]
    undecided = [name.replace("_", " ") for name, harm in harms.items() if harm["undecided"]]
    tripped = [name for name, change in guardrails.items() if change["risen"]]
    warnings = []
    if fallen:
        warnings.append(f"it fails {_listed(fallen)} clearly more often")
    if risen:
        warnings.append(f"{_listed(risen)} have clearly risen")
    if tripped:
        warnings.append(f"it trips {_listed(tripped)} clearly more often")
    if undecided:
        warnings.append(f"a rise in {_listed(undecided)} cannot be ruled out")
    if not warnings:
        return f"{_OUTCOMES[better]}." if better else f"{_OUTCOMES[None]}: the difference may be chance."
    link = "and" if better == "a" else "but"
    return f"{_OUTCOMES[better]} in success, {link} {'; '.join(warnings)}."


def _listed(names: list[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
