"""Builds verifiers from config sections: `_target_` and its arguments."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from .guard import GuardedVerifier
from .verdict import Verifier


def load_object(target: str) -> Any:
    """`package.module:NAME`, `package.module.NAME` or `path/to/file.py:NAME`."""
    source, _, name = target.rpartition(":" if ":" in target else ".")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        return getattr(module, name)
    except Exception as error:
        raise ValueError(f"cannot load {target}: {type(error).__name__}: {error}") from error


def instantiate(section: Mapping[str, object]) -> Any:
    """Calls `_target_` with the section's other keys. Raises ValueError."""
    arguments = dict(section)
    if not isinstance(target := arguments.pop("_target_", None), str):
        raise ValueError("_target_ is not set: name your class, as in file.py:NAME")
    try:
        return load_object(target)(**arguments)
    except TypeError as error:
        raise ValueError(str(error)) from error


def build_verifier(section: Mapping[str, object]) -> Verifier:
    verifier: Verifier = instantiate(section)
    if not callable(getattr(verifier, "verify", None)):
        raise ValueError(f"{section['_target_']} has no verify method")
    return verifier


def guarded(section: Mapping[str, object], timeout_s: float = 60.0, processes: int = 2) -> GuardedVerifier:
    return GuardedVerifier(partial(build_verifier, dict(section)), timeout_s, processes)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    name = "ballast_user_" + "_".join(path.with_suffix("").parts[1:]).replace(".", "_")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
