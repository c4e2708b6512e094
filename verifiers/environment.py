"""An environment's own reward as the verdict."""

from .attempt import Attempt
from .verdict import Verdict

TABLE, EPISODE = "environment", "episode"  # the record in which an environment keeps its `reward`


class EnvironmentVerifier:
    """Maps the sum of an episode's rewards from [low, high] to [0, 1], and holds it there."""

    runs_inline = True

    def __init__(self, low: float = 0.0, high: float = 1.0) -> None:
        if not low < high:
            raise ValueError("low must be below high")
        self._low, self._high = low, high

    def verify(self, attempt: Attempt) -> Verdict:
        if (reward := attempt.after.get(TABLE, {}).get(EPISODE, {}).get("reward", self._low)) is None:
            return Verdict.unscorable("the environment's reward is not a number")
        return Verdict(min(max((reward - self._low) / (self._high - self._low), 0.0), 1.0))
