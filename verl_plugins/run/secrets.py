"""Keeps values from the environment, and keys in URLs, out of what a run prints and saves."""

import re
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any, Self

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from ..settings import Settings
from .urls import mask_urls

Place = tuple[Any, ...]  # the keys that lead to a value
FROM_ENVIRONMENT = re.compile(r"\$\{\s*oc\.env\s*:")
USERS_SECTIONS = (("ballast",), ("verifier",), ("reward", "custom_reward_function", "reward_kwargs"))
UNTOUCHED = ("hydra", "ray_kwargs", "transfer_queue")  # copied into configs that take only plain values


class Secret(str):
    """The true text to whatever uses it, and `shown` to `pprint` and YAML, with which verl and Hydra dump a config."""

    shown: str

    def shown_as(self, shown: str) -> Self:
        self.shown = shown
        return self

    def __repr__(self) -> str:
        return repr(self.shown)


yaml.add_multi_representer(Secret, lambda dumper, secret: dumper.represent_str(secret.shown))


def hide(config: DictConfig) -> None:
    """Makes a Secret of each such value in the users' sections, and of the values elsewhere that it was built from."""
    written = {place: text for place, text in _texts(OmegaConf.to_container(config)) if place[0] not in UNTOUCHED}
    sources = {
        place: value
        for place, text in written.items()
        if (FROM_ENVIRONMENT.search(text) or mask_urls(text) != text) and (value := _text_at(config, place))
    }
    if not sources:
        return
    secrets = {
        place: value
        for place in written
        if any(place[: len(section)] == section for section in USERS_SECTIONS)
        and (value := _text_at(config, place))
        and ("${" in written[place] or place in sources)
        and any(source in value for source in sources.values())
    }
    for place in _typed(config, {place: written[place] for place in secrets}):
        written[place] = secrets[place]  # only a URL's key is masked
        if mask_urls(secrets[place]) == secrets[place]:
            del secrets[place]
    secrets |= {
        place: source
        for place, source in sources.items()
        if place[0] != "ballast" and any(source in secret for secret in secrets.values())
    }
    config._set_flag("allow_objects", True)  # OmegaConf has no public way to hold a subclass of str
    for place, value in secrets.items():
        _put(config, place, Secret(value).shown_as(mask_urls(written[place])))


def reveal(config: DictConfig) -> dict[Place, str]:
    """Makes a resolved config's Secrets plain again, for the workers. Returns what to show in their places."""
    secrets = {place: text for place, text in _texts(OmegaConf.to_container(config)) if isinstance(text, Secret)}
    for place, secret in secrets.items():
        _put(config, place, str(secret))
    return {place: secret.shown for place, secret in secrets.items()}


def for_display(config: DictConfig, shown: dict[Place, str]) -> Any:
    """The config as plain data, with `shown` in the places of its secrets."""
    document = OmegaConf.to_container(config, resolve=True)
    for place, text in shown.items():
        _put(document, place, text)
    return document


def _typed(config: DictConfig, written: dict[Place, str]) -> list[Place]:
    """A number, a flag or a choice may come from the environment too. It is no secret, and saved settings need it."""
    section = {"ballast": OmegaConf.to_container(config.ballast, resolve=True)}
    for place in (place for place in written if place[0] == "ballast"):
        _put(section, place, written[place])
    try:
        Settings.model_validate(section["ballast"])
    except ValidationError as error:
        refused = [("ballast", *finding["loc"]) for finding in error.errors()]
        return [place for place in written if any(place[: len(each)] == each[: len(place)] for each in refused)]
    return []


def _texts(node: object, place: Place = ()) -> Iterator[tuple[Place, str]]:
    if isinstance(node, str):
        yield place, node
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _texts(child, (*place, key))


def _text_at(config: DictConfig, place: Place) -> str | None:
    try:
        value = reduce(getitem, place, config)
    except OmegaConfBaseException:  # a variable that only the workers have
        return None
    return value if isinstance(value, str) else None


def _put(node: Any, place: Place, text: str) -> None:
    reduce(getitem, place[:-1], node)[place[-1]] = text
