"""The parts of a run that its config chooses."""

from ..monitors.custom import CustomMonitors, Monitor
from ..parts import Parts
from ..routing.filters import GroupFilter
from ..routing.samplers import TaskSampler
from ..settings import Settings


class RunParts(Parts):
    """Builds them all, so making one also checks them. None stands for the router's own."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        sampler, group_filter = settings.router.sampler, settings.router.group_filter
        self.sampler = self.build("ballast.router.sampler", sampler, TaskSampler) if sampler else None
        self.filter = self.build("ballast.router.group_filter", group_filter, GroupFilter) if group_filter else None
        self.monitors = CustomMonitors(
            {
                name: self.build(f"ballast.monitors.custom.{name}", section, Monitor)
                for name, section in settings.monitors.custom.items()
            }
        )
