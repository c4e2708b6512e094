"""Fills the report's template."""

import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..files import write_whole
from ..routing.storage import summarise_quarantine
from ..run.logs import ENDING, QUARANTINE, TRAJECTORIES, parse_row
from ..run.reading import RunRecord
from .charts import figures

MAX_GROUPS, MAX_GROUP_BYTES = 60, 2_000_000  # for the whole page
MAX_SEGMENT_CHARS = 4000


def write_report(runs: Sequence[RunRecord], out: Path) -> None:
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    shown = [_run(run, share=1 / len(runs)) for run in runs]
    page = templates.get_template("report.html.jinja").render(runs=shown, plotly=_plotly_js(), limit=MAX_SEGMENT_CHARS)
    write_whole(out, [page.encode("utf-8", "replace").decode("utf-8")])


def _run(run: RunRecord, share: float) -> dict[str, object]:
    shadow = [value for _, data in run.rows if (value := data.get("ballast/shadow/success")) is not None]
    return {
        "name": run.folder.resolve().name,
        "steps": run.rows[-1][0],
        "shadow": shadow,
        "findings": run.findings(),
        "notes": run.notes(),
        "ending": run.document(ENDING),
        "figures": figures(run),
        "quarantine": summarise_quarantine(run.document(QUARANTINE).get("tasks", [])),
        "groups": _sampled_groups(run.folder / TRAJECTORIES, share),
    }


def _sampled_groups(path: Path, share: float) -> list[dict[str, object]]:
    """Spread evenly over the run, newest first, without reading the rest of what may be a large file."""
    if not path.exists():
        return []
    size, count = path.stat().st_size, math.ceil(MAX_GROUPS * share)
    lines: dict[int, bytes] = {}
    with path.open("rb") as file:
        for place in reversed(range(count)):
            file.seek(size * place // count)
            if place:
                file.readline()  # the rest of the line that the seek landed in
            start, line = file.tell(), file.readline()
            if line.endswith(b"\n") and sum(map(len, lines.values())) + len(line) <= MAX_GROUP_BYTES * share:
                lines[start] = line
    return [group for line in lines.values() if (group := parse_row(line)) and "trajectories" in group]


def _plotly_js() -> str:
    spec = importlib.util.find_spec("plotly")  # only its bundle is needed, and importing it is slow
    assert spec and spec.origin
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
