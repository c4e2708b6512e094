"""`ballast report`"""

import json
from argparse import Namespace
from pathlib import Path

from ..files import refuse_overwrite
from ..report.page import write_report
from ..run.reading import open_run

REPORT = "report.html"


def run(args: Namespace) -> None:
    runs = [open_run(path) for path in args.runs]
    out = args.out or (runs[0].folder / REPORT if len(runs) == 1 else Path(REPORT))
    refuse_overwrite(out, [*args.runs, *(log for each in runs for log in each.folder.glob("*.json*"))])
    write_report(runs, out)
    print(json.dumps({"report": str(out)}) if args.json else f"Wrote {out}")
