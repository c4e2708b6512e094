"""Siblings share the tokens that they would have drawn alike, and each is still an exact sample of the policy.

Of the siblings that stand at the same point, one generates the turn. Each other keeps its tokens one by one, with the
probability that the policy gave each. At the first that it does not keep, it draws among all other tokens.
"""

import asyncio
import math
import random
from array import array
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple


class Drawn(NamedTuple):
    token_ids: list[int]
    log_probs: list[float]
    versions: tuple[int, ...] = ()  # of the weights that drew them


Engine = Callable[[list[int], int, int | None], Awaitable[Drawn]]
"""(context, the most tokens, a token that may not be drawn or None)"""


@dataclass
class _Turn:
    drawn: "asyncio.Future[Drawn | None]"
    followers: int = 0


@dataclass
class SharedTurns:
    """Of one group. `count_active` hears how many episodes stop or go on, for an engine that waits for them all."""

    stop_ids: list[int]
    count_active: Callable[[int], None] = lambda _: None
    _turns: dict[bytes, _Turn] = field(default_factory=dict)

    async def generate(self, engine: Engine, context: list[int], room: int, rng: random.Random) -> Drawn:
        key = blake2b(array("q", [room, *context]), digest_size=16).digest()  # a context itself is too large to keep
        if key not in self._turns:
            return await self._lead(key, engine, context, room)
        if (lead := await self._follow(self._turns[key])) is None:
            return await engine(context, room, None)
        kept = next((place for place, each in enumerate(lead.log_probs) if rng.random() >= math.exp(each)), None)
        if kept is None:
            return lead
        other = await engine(context + lead.token_ids[:kept], 1, lead.token_ids[kept])
        if not other.token_ids:
            return other
        among_all = other.log_probs[0] + math.log(-math.expm1(lead.log_probs[kept]))
        own = Drawn(
            lead.token_ids[:kept] + other.token_ids, [*lead.log_probs[:kept], among_all], lead.versions + other.versions
        )
        if own.token_ids[-1] in self.stop_ids or len(own.token_ids) >= room:
            return own
        rest = await self.generate(engine, context + own.token_ids, room - len(own.token_ids), rng)
        return Drawn(own.token_ids + rest.token_ids, own.log_probs + rest.log_probs, own.versions + rest.versions)

    async def _lead(self, key: bytes, engine: Engine, context: list[int], room: int) -> Drawn:
        turn = self._turns[key] = _Turn(asyncio.get_running_loop().create_future())
        drawn = None
        try:
            drawn = await engine(context, room, None)
            return drawn
        finally:  # if this episode fails, its followers generate for themselves
            self.count_active(turn.followers)
            turn.drawn.set_result(drawn)

    async def _follow(self, turn: _Turn) -> Drawn | None:
        if not turn.drawn.done():
            turn.followers += 1
            self.count_active(-1)
        try:
            return await asyncio.shield(turn.drawn)
        finally:
            if not turn.drawn.done():  # timed out
                turn.followers -= 1
                self.count_active(1)
