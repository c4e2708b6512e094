"""Time to draw and route a step of 1,024 groups, and the memory of the whole process, at two sizes.

Exits 1 if a million tasks take 50 ms a step or 300 MB, or half as long again per step as 100,000 do.
"""

import random
import resource
import statistics
import sys
import time

from verl_plugins.routing.catalog import Catalog, Task
from verl_plugins.routing.group import Group
from verl_plugins.routing.router import Router
from verl_plugins.settings import RouterSettings

GROUPS, STEPS, KINDS, K = 1024, 200, 20, 4
MAX_MS, MAX_MB, MAX_GROWTH = 50, 300, 1.5


def step_times(tasks: int) -> list[float]:
    catalog = Catalog(Task(f"ticket-{n:09}", f"kind-{n % KINDS}", stages=3 * (n % KINDS == 1)) for n in range(tasks))
    router, rng, times = Router(catalog, RouterSettings(), success=0.9), random.Random(0), []
    for step in range(1, STEPS + 1):
        started = time.perf_counter()
        router.begin_step(step)
        draws = router.draw(GROUPS)
        drawing = time.perf_counter() - started
        rewards = [[float(rng.random() < draw.task % KINDS / (KINDS - 1)) for _ in range(K)] for draw in draws]
        started = time.perf_counter()
        for draw, each in zip(draws, rewards, strict=True):
            router.observe(draw, Group(each, draw.stage))
        times.append(1e3 * (drawing + time.perf_counter() - started))
        assert len(draws) == GROUPS
    return times


def main() -> int:
    medians = []
    for tasks in (100_000, 1_000_000):
        times = step_times(tasks)
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        medians.append(statistics.median(times))
        print(
            f"{tasks:>9,} tasks: median {medians[-1]:.1f} ms a step, slowest {max(times):.1f} ms, peak {peak_mb:.0f} MB"
        )
    print(f"growth per step: {medians[1] / medians[0]:.2f}x")
    return int(medians[1] >= MAX_MS or peak_mb >= MAX_MB or medians[1] / medians[0] > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
