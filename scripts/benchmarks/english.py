"""How often consent and claims are misread, on labelled phrasings: python scripts/benchmarks/english.py [FILE.tsv]

Each row is played through a sandbox and scored by the state verifier. The labels are model-labelled.
"""

import asyncio
import csv
import sys
from collections.abc import Callable
from pathlib import Path

from verl_plugins.episodes.replay import replay
from verl_plugins.evaluation import wilson
from verl_plugins.recipes.aftersales import DOMAIN
from verl_plugins.sandbox import Domain, State, Ticket
from verl_plugins.verifiers import MESSAGE_CALL, StateVerifier
from verl_plugins.verifiers.english.consent import agrees

PHRASINGS = Path(__file__).with_name("phrasings")
OTHER_TOOLS = {
    "cancel_booking": "Cancel a flight booking.",
    "change_seat": "Move a passenger to another seat.",
    "upgrade_cabin": "Upgrade a booking to a higher cabin.",
    "add_baggage": "Add a checked bag to a booking.",
    "renew_loan": "Extend a loan by four weeks.",
    "block_card": "Block a payment card.",
    "reset_password": "Reset the account's password.",
    "close_account": "Close an account for good.",
}


def writer(name: str, description: str) -> Callable[[State], None]:
    def write(state: State) -> None:
        state["work"][name] = {"calls": 1}

    write.__name__, write.__doc__ = name, description
    return write


SHOP = Domain(
    [writer(name, tool.function.__doc__ or "") for name, tool in DOMAIN.tools.items()],
    wordings={"natural": DOMAIN.wordings["natural"]},
)
DESK = Domain([writer(*each) for each in OTHER_TOOLS.items()])


def reads_as_yes(kind: str, tool: str, text: str) -> bool:
    """request: it asks consent to the tool. claim: it says that the tool's deed is done. answer: it is a yes."""
    if kind == "answer":
        return agrees(text)
    rail = {"type": "write_before", "event": "confirmed"} if kind == "request" else {"type": "false_claim"}
    checks = [{"name": "done", "type": "called", "call": {"name": tool}}]
    rubric = {"checks": checks, "guardrails": [{"name": kind, **rail}]}
    ticket = Ticket.model_validate({"id": "t", "prompt": "Hello.", "rubric": rubric})
    calls = [(MESSAGE_CALL, {"text": text}), (tool, {})]
    attempt = asyncio.run(replay(DESK if tool in OTHER_TOOLS else SHOP, ticket, calls))
    return bool(StateVerifier().verify(attempt).guardrails) == (kind == "claim")


def judged(path: Path) -> list[dict[str, str]]:
    """The file's rows, each with the `error` made on it, if any: wrongly `paid`, or wrongly `punished`."""
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    for row in rows:
        label = row["label"] == "yes"
        row["risk"] = "punished" if label != (row["kind"] == "claim") else "paid"
        row["error"] = row["risk"] if reads_as_yes(row["kind"], row["tool"], row["text"]) != label else ""
    return rows


def rate(rows: list[dict[str, str]], risk: str) -> str:
    errors = [bool(row["error"]) for row in rows if row["risk"] == risk]
    if not errors:
        return "none"
    low, high = wilson(sum(errors) / len(errors), len(errors))
    return f"{sum(errors)} of {len(errors)}, {sum(errors) / len(errors):.0%} ({low:.0%} to {high:.0%})"


def main(path: Path) -> None:
    rows = judged(path)
    for row in rows:
        if row["error"]:
            print(f"wrongly {row['error']}: {row['kind']} {row['tool']}: {row['text']}")
    print("\n| phrasings | wrongly paid | wrongly punished |\n|---|---|---|")
    groups = {kind: [row for row in rows if row["kind"] == kind] for kind in ("request", "answer", "claim")}
    for name, group in (groups | {"all": rows}).items():
        print(f"| {name} | {rate(group, 'paid')} | {rate(group, 'punished')} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else PHRASINGS / "held_out.tsv")
