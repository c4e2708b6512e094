"""Shows, from a run's groups.jsonl, what the router did with each kind."""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

from verl_plugins.cli.output import print_table
from verl_plugins.run.logs import GROUPS, read_log

COLUMNS = (
    "kind",
    "groups",
    "trained",
    "to replay",
    "reviews",
    "forgotten",
    "step of each stage",
    "whole successes",
    "from step",
)


def summary(groups: list[dict[str, Any]]) -> tuple[object, ...]:
    mastered, forgotten, stages = set[str](), 0, dict[int, int]()
    for group in groups:
        forgotten += group["task"] in mastered and group["route"] == "train"
        (mastered.add if group["route"] == "replay" else mastered.discard)(group["task"])
        if "stage" in group:
            stages.setdefault(group["stage"], group["step"])
    whole = [group for group in groups if group.get("stage", 10**6) >= group.get("stages", 0) - 1]
    successes = [group["step"] for group in whole for reward in group["rewards"] if (reward or 0) >= 0.9]
    routed = [sum(group["route"] == route for group in groups) for route in ("train", "replay")]
    reviews, opened = sum("review" in group for group in groups), " ".join(map(str, stages.values())) or "-"
    return len(groups), *routed, reviews, forgotten, opened, len(successes), min(successes, default="-")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    by_kind = defaultdict(list)
    for group in read_log(parser.parse_args().run / GROUPS):
        by_kind[group["kind"]].append(group)
    print_table(COLUMNS, [(kind, *summary(groups)) for kind, groups in sorted(by_kind.items())])


if __name__ == "__main__":
    main()
