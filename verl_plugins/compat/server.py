"""The in-process rollout engine, with the arguments that it was released with."""

from ..recipes.faults import DegradedServer
from ..settings import CpuSettings
from .keys import FAULTS


class CpuServer(DegradedServer):
    """Takes its faults and its meter as one section of settings."""

    def __init__(
        self, model_path: str, stop_ids: list[int], max_tokens: int, max_batch: int, seed: int, faults: CpuSettings
    ) -> None:
        injected = {name: getattr(faults, name) for name in FAULTS}
        super().__init__(model_path, stop_ids, max_tokens, max_batch, seed, faults.meter, **injected)
