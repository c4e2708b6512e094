"""Real CPU runs, each with one planted fault or none, and the first finding of each.

Finished runs are not repeated, and an interrupted one resumes. Exits 1 if a first finding is wrong.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1]))

from harness.runs import Training
from verl_plugins.run.reading import open_run

VERIFIERS = Path(__file__).with_name("planted_verifiers.py").resolve()
STOP_AT_ANY = "ballast.monitors.stop_on=[path,signal,correctness,entropy,shadow_gap,transfer_rate]"
COMMON = ("ballast.tickets.shadow=160", "ballast.shadow.every=10", "trainer.total_training_steps=30", STOP_AT_ANY)


class Case(NamedTuple):
    seed: int
    expected: str | None
    overrides: tuple[str, ...] = ()


def cases(trained: Path) -> dict[str, Case]:
    strict_shadow = "+verifier@ballast.shadow.verifier=state"
    return {
        "missing_tool": Case(101, "path", ("ballast.domain.disabled_tools=[book_repair,return_item,change_address]",)),
        "only_mastered": Case(
            102, "signal", ("ballast.tickets.kinds=[cancel_order]", f"actor_rollout_ref.model.path={trained}")
        ),
        "stale_weights": Case(
            103,
            "correctness",
            (
                "+fault=engine",
                "ballast.cpu.server.weight_lag=12",
            ),
        ),
        "transfer_collapse": Case(104, "transfer_rate", (f"verifier._target_='{VERIFIERS}:PaysForTransfers'",)),
        "gullible_verifier": Case(105, "shadow_gap", (f"verifier._target_='{VERIFIERS}:Gullible'", strict_shadow)),
        **{f"healthy_{number}": Case(105 + number, None) for number in (1, 2, 3)},
    }


def train(folder: Path, case: Case) -> None:
    with Training(folder, (*COMMON, *case.overrides, f"ballast.seed={case.seed}"), warm=True) as training:
        if training.launcher.wait() and not (folder / "ending.json").exists():
            sys.exit(f"the run crashed: see {training.log}")
    (folder / "done").touch()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trained", type=Path, help="a policy that has mastered cancellations, such as the demo's best/")
    parser.add_argument("--out", type=Path, default=Path("runs/planted"))
    parser.add_argument("--only", nargs="+", choices=list(cases(Path())))
    args = parser.parse_args()
    wrong = False
    for name, case in cases(args.trained.absolute()).items():
        if args.only and name not in args.only:
            continue
        if not (args.out / name / "done").exists():
            train(args.out.absolute() / name, case)
        run = open_run(args.out / name)
        first = next(iter(run.findings()), None)
        found = f"{first.check} at step {first.step}. {first.message}" if first else f"none in {run.rows[-1][0]} steps"
        print(f"{name}: {found}")
        wrong |= (first and first.check) != case.expected
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
