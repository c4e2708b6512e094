"""The after-sales domain and its Verifier, with faults in a tenth of the episodes."""

import asyncio
import math
import random
from typing import Any

from drills.hindered import hindered_domain
from verl_plugins.verifiers import Attempt, StateVerifier

SHARE = 0.02  # of each of five faults: a tool hangs or raises, or the verifier hangs, raises or scores NaN
OVERRIDES = (
    "ballast.domain.target=drills.flaky:DOMAIN",
    "verifier._target_=drills.flaky.FlakyVerifier",
    "ballast.deterministic=false",
    "ballast.episode.tool_timeout_s=0.5",
    "ballast.scoring.timeout_s=0.5",
)


async def _maybe_fail(**_arguments: Any) -> None:
    if (draw := random.random()) < SHARE:
        await asyncio.Event().wait()
    if draw < 2 * SHARE:
        raise ConnectionError("planted")


class FlakyVerifier:
    runs_inline = True

    def __init__(self, **settings: Any) -> None:
        self._sound = StateVerifier(**settings)

    async def verify(self, attempt: Attempt) -> Any:
        await _maybe_fail()
        return math.nan if random.random() < SHARE else self._sound.verify(attempt)


DOMAIN = hindered_domain(_maybe_fail)
