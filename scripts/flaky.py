"""The after-sales domain and its Verifier, with faults in a tenth of the episodes."""

import asyncio
import functools
import math
import random
from typing import Any

from verl_plugins.recipes.aftersales import DOMAIN as SOUND
from verl_plugins.sandbox import Domain
from verl_plugins.verifiers import Attempt, StateVerifier

SHARE = 0.02  # of each of five faults: a tool hangs or raises, or the verifier hangs, raises or scores NaN
OVERRIDES = (
    "ballast.domain.target=flaky:DOMAIN",
    "verifier._target_=flaky.FlakyVerifier",
    "ballast.deterministic=false",
    "ballast.episode.tool_timeout_s=0.5",
    "ballast.scoring.timeout_s=0.5",
)


async def _maybe_fail() -> None:
    if (draw := random.random()) < SHARE:
        await asyncio.Event().wait()
    if draw < 2 * SHARE:
        raise ConnectionError("planted")


@functools.wraps(SOUND.tools["get_order"].function)
async def get_order(*args: Any, **kwargs: Any) -> Any:
    """Nearly every episode calls it once."""
    await _maybe_fail()
    return SOUND.tools["get_order"].function(*args, **kwargs)


class FlakyVerifier:
    runs_inline = True

    def __init__(self, **settings: Any) -> None:
        self._sound = StateVerifier(**settings)

    async def verify(self, attempt: Attempt) -> Any:
        await _maybe_fail()
        return math.nan if random.random() < SHARE else self._sound.verify(attempt)


DOMAIN = Domain(
    [get_order if name == "get_order" else each for name, each in SOUND.tools.items()],
    wordings=SOUND.wordings,
    make_ticket=SOUND.make_ticket,
)
