"""The file of `ballast eval --save`: an episode a line, which `compare`, `episodes`, `score` and `sft` all read."""

import dataclasses
import hashlib
import json
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from ..episodes.protocols import Message
from ..episodes.record import Episode
from ..errors import BadInput, describe
from ..files import write_whole
from ..routing.group import reaches
from ..sandbox import Ticket
from ..verifiers import Verdict
from .logs import LOG_VERSION, read_growing
from .urls import mask_urls

COUNTED = ("prompt_tokens", "completion_tokens")


class SavedEpisode(BaseModel):
    """One line. `messages` are in OpenAI's format."""

    version: int = Field(default=LOG_VERSION, le=LOG_VERSION)
    task_id: str
    kind: str
    sample: int
    success: bool
    reward: float | None
    verdict: Verdict
    ending: str = ""
    tokens: dict[str, int] = Field(default_factory=dict)
    ticket: str = ""  # a digest of its content
    setup: dict[str, object] = Field(default_factory=dict)
    messages: list[Message] = Field(default_factory=list)

    def as_line(self) -> str:
        return json.dumps(self.model_dump()) + "\n"


class SavedEpisodes:
    """An evaluation's episodes so far. With a `path`, each is on disk as soon as it ends."""

    def __init__(self, path: Path | None, setup: dict[str, object]) -> None:
        self._path, self._setup = path, setup
        found = read_saved(path) if path and path.exists() else []
        for other in (each.setup for each in found if each.setup != setup):
            differs = next(key for key in setup | other if setup.get(key) != other.get(key))
            what = "other episode settings or another verifier" if differs == "rules" else f"another {differs}"
            raise BadInput(f"{path} holds an evaluation with {what}: choose another --save")
        self.lines = {(each.task_id, each.sample): each for each in found if each.reward is not None}
        if path:  # without a torn last line, or the unscorable episodes, which are played again
            write_whole(path, (each.as_line() for each in self.lines.values()))

    def has(self, ticket: Ticket, sample: int) -> bool:
        if (line := self.lines.get((ticket.id, sample))) and line.ticket != _digest_of(ticket):
            raise BadInput(f"{self._path} holds another ticket with the id {ticket.id!r}: choose another --save")
        return line is not None

    def add(self, ticket: Ticket, sample: int, episode: Episode, verdict: Verdict, success: float) -> SavedEpisode:
        line = self.lines[ticket.id, sample] = SavedEpisode(
            task_id=ticket.id,
            kind=ticket.kind,
            sample=sample,
            success=verdict.reward is not None and reaches(verdict.reward, success),
            reward=verdict.reward,
            verdict=dataclasses.replace(verdict, error=verdict.error and mask_urls(verdict.error)),
            ending=episode.ending,
            tokens={name: episode.counters[name] for name in COUNTED},
            ticket=_digest_of(ticket) if self._path else "",
            setup=self._setup,
            messages=episode.conversation if self._path else [],
        )
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(line.as_line())
        return line


def read_saved(path: Path) -> list[SavedEpisode]:
    lines = []
    for place, row in read_growing(path):
        try:
            lines.append(SavedEpisode.model_validate(row))
        except ValidationError as error:
            raise BadInput(f"{place}: not a line of `ballast eval --save`: {describe(error)}") from None
    return lines


def digest(content: object) -> str:
    return hashlib.blake2b(json.dumps(content, default=str, sort_keys=True).encode(), digest_size=8).hexdigest()


def _digest_of(ticket: Ticket) -> str:
    return digest(ticket.model_dump(exclude_defaults=True))
