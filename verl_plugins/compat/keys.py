"""Released settings under their old keys: on a command line, in a config, in a saved run, and in Python."""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, model_validator

RENAMED = {"thrift": "rollout", "hope": "failure_weight", "focus": "priority_exponent"}
TAU = {"data_dir": None, "exact": False}  # now in domain.options
FAULTS = {"weight_lag": 0, "weight_bits": None}  # now in cpu.server
DEGRADED = "verl_plugins.recipes.faults:DegradedServer"


def with_old_keys(defaults: dict[str, Any]) -> dict[str, Any]:
    """Hydra overrides only keys that exist. An old key follows its new one until it is set, and then it wins."""
    router = {old: f"${{.{RENAMED[old]}}}" for old in ("hope", "focus")}
    thrift = {name: f"${{..rollout.{name}}}" for name in defaults["rollout"]}
    return defaults | {
        "thrift": thrift,
        "tau": TAU,
        "router": defaults["router"] | router,
        "cpu": defaults["cpu"] | FAULTS,
    }


class OldKeys(BaseModel):
    """A section of the settings that takes its old keys, and answers to them."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        values, fields = dict(given), cls.model_fields
        for old, new in RENAMED.items():
            if old in values and new in fields:
                value = values.pop(old)
                values[new] = dict(values.get(new, {})) | value if isinstance(value, dict) else value
        if "domain" in fields and (tau := _changed(dict(values.pop("tau", {})), TAU)):
            domain = dict(values.get("domain", {}))
            values["domain"] = domain | {"options": domain.get("options", {}) | tau}
        if "server" in fields and (
            faults := _changed({key: values.pop(key) for key in FAULTS if key in values}, FAULTS)
        ):
            values["server"] = {"target": DEGRADED, **(values.get("server") or {}), **faults}
        return values

    if not TYPE_CHECKING:  # or mypy would let any name pass

        def __getattr__(self, name: str) -> object:
            values = vars(self)
            if RENAMED.get(name) in values:
                return values[RENAMED[name]]
            if name in FAULTS and "server" in values:
                return (values["server"] or {}).get(name, FAULTS[name])
            if name == "tau" and "domain" in values:
                options = {key: value for key, value in values["domain"].options.items() if key in TAU}
                return pkgutil.resolve_name("verl_plugins.recipes.tau_retail:TauSettings")(**options)
            return super().__getattr__(name)


def _changed(values: dict[str, object], defaults: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if key not in defaults or value != defaults[key]}
