"""A run's metrics as Plotly figures."""

import html
import math
from collections import defaultdict
from dataclasses import dataclass

from ..monitors.averages import mean
from ..run.reading import RunRecord

MAX_POINTS, MAX_LINES = 400, 16


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, str]  # label: metric. A metric that ends in "/" stands for all below it.
    right: tuple[str, ...] = ()  # labels on a second axis
    stacked: bool = False


CHARTS = (
    Chart(
        "Training against shadow reward",
        {"training": "ballast/reward", "shadow": "ballast/shadow/reward", "gap, kind for kind": "ballast/shadow/gap"},
    ),
    Chart("Shadow success by kind", {"all": "ballast/shadow/success", "": "ballast/shadow/success/"}),
    Chart("Routes, in groups a step", {"": "ballast/route/"}, stacked=True),
    Chart("Unlocked stage by kind", {"": "ballast/stage/"}),
    Chart("KL to the reference, and beta", {"KL": "ballast/kl", "beta": "ballast/beta"}),
    Chart(
        "Clipping and importance weights",
        {
            "clipped": "actor/pg_clipfrac",
            "truncated": "ballast/tis/truncated",
            "rollout KL": "rollout_corr/k3_kl",
            "effective sample size": "ballast/tis/ess",
        },
        right=("effective sample size",),
    ),
    Chart("Entropy", {"over actions": "ballast/action_entropy", "per token": "actor/entropy"}, right=("per token",)),
    Chart("Transfer rate", {"training": "ballast/transfer_rate", "shadow": "ballast/shadow/transfer_rate"}),
)
STOCK_REWARD = Chart("Training reward", {"training": "critic/score/mean"})


def figures(run: RunRecord) -> list[dict[str, object]]:
    series: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    for step, data in run.rows:
        for name, value in data.items():
            if value is not None:
                series[name].append((step, value))
    charts = CHARTS if "ballast/reward" in series else (STOCK_REWARD, *CHARTS[1:])
    return [{"title": chart.title, "data": _traces(chart, series)} for chart in charts]


def _rounded(value: float) -> float:
    """The largest floats round up to infinity, which a browser's JSON refuses."""
    return rounded if math.isfinite(rounded := float(f"{value:.4g}")) else value


def _traces(chart: Chart, series: dict[str, list[tuple[int, float]]]) -> list[dict[str, object]]:
    lines = {
        label or name.removeprefix(metric): points
        for label, metric in chart.lines.items()
        for name, points in series.items()
        if name == metric or (metric.endswith("/") and name.startswith(metric))
    }
    traces: list[dict[str, object]] = []
    for label, points in list(lines.items())[:MAX_LINES]:
        size = math.ceil(len(points) / MAX_POINTS)
        bins = [points[start : start + size] for start in range(0, len(points), size)]
        trace: dict[str, object] = {
            "name": html.escape(label, quote=False),  # Plotly reads tags in labels
            "x": [each[-1][0] for each in bins],
            "y": [_rounded(mean([value for _, value in each])) for each in bins],
            "mode": "lines+markers" if len(bins) < 15 else "lines",
            "yaxis": "y2" if label in chart.right else "y",
        }
        traces.append(trace | ({"stackgroup": "all", "mode": "none"} if chart.stacked else {}))
    return traces
