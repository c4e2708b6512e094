"""The scripted customer."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from ..verifiers.conversation import CONFIRMED, WITHDREW
from ..verifiers.english.actions import Actions
from ..verifiers.english.consent import agrees, declines, requested
from ..verifiers.matching import mentions
from .ticket import CustomerScript
from .wording import Wording

IDLE_MESSAGES_BEFORE_LEAVING = 3
SAME_MEANING = (("id", "number", "reference", "code"), ("reservation", "booking"), ("user", "customer", "account"))


@dataclass(frozen=True)
class Reply:
    text: str
    event: str | None = None
    leaves: bool = False


class Customer(Protocol):
    timeout_s: float

    async def reply(self, message: str, acted: bool) -> Reply:
        """`acted`: the agent has called a tool since the last reply."""


class Nobody:
    """In a task that has no customer, a message is the final answer."""

    timeout_s = 30.0

    async def reply(self, message: str, acted: bool) -> Reply:
        return Reply("", leaves=True)


class ScriptedCustomer:
    """Gives facts when asked for them, says yes or no when asked to confirm, and leaves if neither happens."""

    timeout_s = 30.0

    def __init__(self, script: CustomerScript, wording: Wording, opening: str, actions: Actions | None = None) -> None:
        """Without `actions`, a request for consent need not name one."""
        self._script, self._wording, self._actions = script, wording, actions
        self._told = {name for name, value in script.facts.items() if mentions(opening, value)}
        self._idle_messages = 0

    async def reply(self, message: str, acted: bool) -> Reply:
        wording = self._wording
        asked = [name for name in self._script.facts if self._asks_for(name, message)]
        if wording.confirm_cues:
            is_asked = is_clear = any(mentions(message, cue) for cue in wording.confirm_cues)
        else:
            named = requested(message, self._actions or Actions.of({}))
            is_asked = named is not None
            is_clear = bool(named) if self._actions else is_asked
        # Nobody can agree to a new address before they have given it.
        if is_clear and self._told.issuperset(asked):
            return Reply(wording.yes, "confirmed") if self._script.confirms else Reply(wording.no, "withdrew")
        if asked:
            self._told.update(asked)
            return Reply(" ".join(wording.fact.format(name=name, value=self._script.facts[name]) for name in asked))
        self._idle_messages += 1
        leaves = self._idle_messages >= IDLE_MESSAGES_BEFORE_LEAVING
        return Reply(wording.unclear if is_asked else wording.idle, leaves=leaves)

    def _asks_for(self, fact: str, message: str) -> bool:
        cues = (*spellings_of(fact), *self._script.cues.get(fact, ()), *self._wording.fact_cues.get(fact, ()))
        return any(mentions(message, cue) for cue in cues)


class RecordedCustomer:
    """Says what a customer said in a logged conversation, a reply for each message."""

    timeout_s = 30.0

    def __init__(self, replies: Iterable[str]) -> None:
        self._replies = iter(replies)

    async def reply(self, message: str, acted: bool) -> Reply:
        return as_reply(next(self._replies, ""))


def as_reply(text: str) -> Reply:
    """A person's words, with the yes or no that they hold."""
    return Reply(text, CONFIRMED if agrees(text) else WITHDREW if declines(text) else None)


@cache
def spellings_of(fact: str) -> list[str]:
    """`reservation_id` is also asked for as "reservation number" or "booking reference"."""
    words = re.split(r"[\s_-]+", fact.lower())
    options = [next((each for each in SAME_MEANING if word in each), (word,)) for word in words]
    return [fact, *map(" ".join, itertools.product(*options))] if 1 < len(words) <= 4 else [fact]
