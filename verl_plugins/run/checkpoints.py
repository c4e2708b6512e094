"""Ballast's state inside verl's checkpoints. Writing it is what commits a checkpoint."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from ..errors import BadInput
from ..files import write_whole

STATE_VERSION = 1
STATE = Path("ballast", "state.json")
TRACKER = "latest_checkpointed_iteration.txt"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("global_step_"))


def begin(run: Path, step: int) -> Path:
    """Marks the folder as Ballast's, and as unfinished, before verl writes into it."""
    checkpoint = run / f"global_step_{step}"
    (checkpoint / STATE).unlink(missing_ok=True)
    (checkpoint / STATE).parent.mkdir(parents=True, exist_ok=True)
    return checkpoint


def commit(checkpoint: Path, state: dict[str, Any], keep: int | None) -> None:
    step = step_of(checkpoint)
    for file in (*checkpoint.rglob("*"), *checkpoint.parent.glob("*.jsonl")):
        _flush(file)  # or a power cut could keep the commit and lose what it vouches for
    write_whole(checkpoint / STATE, [json.dumps({"version": STATE_VERSION, **state})])
    write_whole(checkpoint.parent / TRACKER, [str(step)])
    earlier = [each for each in complete(checkpoint.parent) if step_of(each) <= step]
    for old in earlier[:-keep] if keep else ():
        if (old / STATE).exists():
            _remove(old)


def remove_unfinished(run: Path) -> None:
    """They can never be resumed from, and each is as large as a whole one."""
    for marker in list(run.glob(f"global_step_*/{STATE.parent}")):
        if not (marker / STATE.name).exists():
            _remove(marker.parent)


def _remove(checkpoint: Path) -> None:
    """Ballast's folder goes last: without it, what is left would pass for a stock verl checkpoint."""
    (checkpoint / STATE).unlink(missing_ok=True)
    for part in set(checkpoint.iterdir()) - {(checkpoint / STATE).parent}:
        shutil.rmtree(part) if part.is_dir() and not part.is_symlink() else part.unlink()
    shutil.rmtree(checkpoint)


def _flush(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def complete(run: Path) -> list[Path]:
    """Oldest first. A stock verl checkpoint, which has no Ballast folder, counts if verl's tracker names it."""
    tracked = (run / TRACKER).read_text().strip() if (run / TRACKER).exists() else None
    folders = [each for each in run.glob("global_step_*") if each.name.removeprefix("global_step_").isdigit()]
    return sorted(
        (
            each
            for each in folders
            if (each / STATE).exists() or (not (each / STATE).parent.exists() and str(step_of(each)) == tracked)
        ),
        key=step_of,
    )


def read_state(checkpoint: Path) -> dict[str, Any] | None:
    """None for a stock verl checkpoint."""
    if not (checkpoint / STATE).parent.exists():
        return None
    if not (checkpoint / STATE).exists():
        raise BadInput(f"{checkpoint} was never finished: resume from an earlier checkpoint")
    state: dict[str, Any] = json.loads((checkpoint / STATE).read_text(encoding="utf-8"))
    if state["version"] > STATE_VERSION:
        raise BadInput(f"{checkpoint} was written by a newer Ballast (format {state['version']}): upgrade to resume it")
    return state
