"""Starts `main_ppo` for an experiment."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import psutil

SCRIPTS = Path(__file__).resolve().parents[1]
LOG = "train.log"


@contextlib.contextmanager
def training(
    folder: Path, recipe: str, overrides: Iterable[str], env: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Launches a run, which resumes if `folder` holds one. Leaving the block ends all that is left of it."""
    folder.mkdir(parents=True, exist_ok=True)
    ray_folder = tempfile.mkdtemp(prefix="ray")
    import_path = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "verl.trainer.main_ppo", "--config-name", recipe, *overrides]
    with (folder / LOG).open("a") as log:
        launcher = subprocess.Popen(
            [*command, f"trainer.default_local_dir={folder.absolute()}"],
            env={**os.environ, "RAY_TMPDIR": ray_folder, "PYTHONPATH": import_path, **env},
            stdout=log,
            stderr=log,
        )
    try:
        yield launcher
    finally:
        if launcher.poll() is None:
            kill_tree(launcher.pid)
        launcher.wait()
        shutil.rmtree(ray_folder, ignore_errors=True)


def kill_tree(pid: int) -> None:
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            process.kill()
