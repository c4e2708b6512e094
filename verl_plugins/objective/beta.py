"""The KL coefficient."""

import math
from typing import Protocol

from verl_plugins.settings import KlSettings


class KlController(Protocol):
    """Chooses the KL coefficient of the next step."""

    beta: float

    def observe(self, kl: float) -> None:
        """Is shown every update's mean KL per generated token."""


class BetaController:
    """Multiplies or divides beta to hold the KL near a target. With `adaptive` off, beta is fixed."""

    def __init__(self, settings: KlSettings) -> None:
        self._settings = settings
        self.beta = settings.beta

    def observe(self, kl: float) -> None:
        """Takes one step's mean KL per generated token. A non-finite one leaves beta alone."""
        settings = self._settings
        if not math.isfinite(kl):
            return
        if kl > settings.high * settings.target:
            self._set(self.beta * settings.factor)
        elif kl < settings.low * settings.target:
            self._set(self.beta / settings.factor)

    def state_dict(self) -> dict[str, float]:
        return {"beta": self.beta}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._set(state["beta"])

    def _set(self, beta: float) -> None:
        if self._settings.adaptive:
            self.beta = min(max(beta, self._settings.floor), self._settings.max_beta)
