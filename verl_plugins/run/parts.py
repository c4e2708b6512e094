"""The parts of a run that its config chooses."""

from ..monitors.protocol import Monitor, Monitors
from ..objective.beta import BetaController, KlController
from ..parts import Parts
from ..routing.filters import GroupFilter
from ..routing.samplers import TaskSampler
from ..routing.successes import RareSuccesses
from ..settings import Settings

REPLAY = "verl_plugins.routing.successes.RareSuccesses"


class RunParts(Parts):
    """Builds them all, so making one also checks them. None stands for the router's own."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        sampler, group_filter = settings.router.sampler, settings.router.group_filter
        self.sampler = self.build("ballast.router.sampler", sampler, TaskSampler) if sampler else None
        self.filter = self.build("ballast.router.group_filter", group_filter, GroupFilter) if group_filter else None
        replay = {"_target_": REPLAY, "success": settings.scoring.success, "seed": settings.seed}
        self.successes = self.build("replay", replay, RareSuccesses) if settings.router.replay_share else None
        own = settings.kl.controller if settings.runs("adaptive_kl") else None
        self.beta: KlController = (
            self.build("ballast.kl.controller", own, KlController) if own else BetaController(settings.kl)
        )
        self.monitors = Monitors(
            {
                name: self.build(f"ballast.monitors.custom.{name}", section, Monitor)
                for name, section in settings.monitors.custom.items()
            }
        )
