"""Time to start, replay and verify each recorded tau2-bench retail episode. Exits 1 at a mean of 2 ms or more."""

import argparse
import asyncio
import statistics
import sys
import time
from pathlib import Path

from verl_plugins.episodes.replay import replay
from verl_plugins.files import read_jsonl
from verl_plugins.recipes.tau_retail import make_domain
from verl_plugins.settings import DomainSettings, Settings
from verl_plugins.verifiers import StateVerifier

MAX_MS = 2.0


async def episode_times(folder: Path, exact: bool) -> list[float]:
    domain = make_domain(Settings(domain=DomainSettings(options={"data_dir": str(folder), "exact": exact})))
    assert domain.tickets
    tickets, verifier, times = {ticket.id: ticket for ticket in domain.tickets()}, StateVerifier(), []
    episodes = [row for _, row in read_jsonl(folder / "recorded-episodes.jsonl") if row["task_id"] in tickets]
    for episode in episodes:
        started = time.perf_counter()
        calls = [(call["name"], call["arguments"]) for call in episode["calls"]]
        verifier.verify(await replay(domain, tickets[episode["task_id"]], calls))
        times.append(1e3 * (time.perf_counter() - started))
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the retail data, with recorded-episodes.jsonl")
    folder, means = parser.parse_args().folder, []
    for mode in ("exact", "default"):
        times = asyncio.run(episode_times(folder, exact=mode == "exact"))
        means.append(statistics.fmean(times))
        print(f"{mode}: {len(times)} episodes, mean {means[-1]:.2f} ms, median {statistics.median(times):.2f} ms")
    return int(max(means) >= MAX_MS)


if __name__ == "__main__":
    sys.exit(main())
