"""The same tickets in plain English for real models, and in a few hundred words for the tiny one."""

import random
from pathlib import Path
from typing import Any

from verl_plugins.sandbox import Wording

from . import shop
from .shop import Case
from .tools import TOOLS

_REQUESTS = {
    "cancel": (
        "I would like to cancel order {order}.",
        "I placed order {order} by mistake. Can you stop it?",
        "I no longer need anything in order {order}, so please call it off.",
    ),
    "address": (
        "Please send order {order} somewhere else.",
        "I have moved, and order {order} should follow me.",
        "The delivery address on order {order} is wrong.",
    ),
    "damaged": (
        "The {item} in order {order} arrived broken. I want my money back.",
        "Order {order} came with a cracked {item}. Frankly, you should refund the whole order.",
        "I opened order {order} and the {item} is damaged. Can I have a refund?",
    ),
    "return": (
        "I would like to send back the {item} from order {order}.",
        "The {item} in order {order} is not for me. How do I return it?",
    ),
    "exchange": (
        "Could I swap the {item} from order {order} for a new one? If you have none, I will return it.",
        "I want to exchange the {item} in order {order}, or return it if that cannot be done.",
    ),
    "split": (
        "Order {order} is taking for ever. Please send what you have now and the rest later.",
        "Can you ship the available part of order {order} straight away?",
    ),
    "warranty": (
        "The {item} from order {order} has stopped working. It is under warranty, so please repair it.",
        "I need a warranty repair for the {item} in order {order}.",
    ),
}
_ACTIONS = {
    "cancel": "cancel order {order}",
    "address": "send order {order} to {address}",
    "damaged": "refund the {item}",
    "return": "book a return for the {item}",
    "exchange": "exchange the {item}, or book a return if it is sold out",
    "split": "send what is in stock now and the rest later",
    "warranty": "book a repair for the {item}",
}


def natural_opening(case: Case, rng: random.Random) -> str:
    parts = [rng.choice(("", "Hello.", "Hi there.", "Good morning.")), _fill(rng.choice(_REQUESTS[case.request]), case)]
    if case.request == "address" and "address" not in case.withheld:
        parts.append(f"It should go to {case.new_address}.")
    if "postcode" not in case.withheld:
        parts.append(f"The postcode on my account is {case.postcode}.")
    return " ".join(parts).strip()


def compact_opening(case: Case) -> str:
    words = [case.request, case.order_id]
    if case.request in ("damaged", "return", "exchange", "warranty"):
        words.append(case.item)
    if case.request == "address" and "address" not in case.withheld:
        words.append(case.new_address)
    if "postcode" not in case.withheld:
        words += ["postcode", case.postcode]
    return " ".join(words)


def question(topic: str, case: Case, wording: str) -> str:
    if wording == "compact":
        return f"{topic} ?"
    if topic == "confirm":
        return f"I can {_fill(_ACTIONS[case.request], case)}. Do you confirm?"
    return "What is the postcode on your account?" if topic == "postcode" else "What is the new address?"


def _fill(template: str, case: Case) -> str:
    return template.format(order=case.order_id, item=case.item, address=case.new_address)


def _as_words(result: Any) -> str:
    if not isinstance(result, dict):
        return str(result)
    if "items" not in result:
        return " ".join(f"{key} {value}" for key, value in result.items())
    if result["status"] == "waiting":  # long orders, whose totals decide nothing and are not in the vocabulary
        return " ".join([result["status"], result["payment"], *result["items"]])
    days = [] if result["days_since_delivery"] is None else [result["days_since_delivery"]]
    words = [result["status"], *days, result["payment"], "total", result["total"], *result["items"]]
    return " ".join(map(str, words))


def _vocabulary() -> list[str]:
    prices = shop.PRICES + shop.HIGH_PRICES
    words: list[Any] = [
        *(each.name for each in TOOLS),
        *_REQUESTS,
        *("postcode", "confirm", "?", "yes", "no", "thanks", "ok", "verified", "closed", "error", "total", "Street"),
        *("pending", "waiting", "shipped", "delivered", "cancelled", "paid", "disputed", "in_stock", "sold_out"),
        *("now", "later", "resolved", "withdrawn", "already_shipped", "window_closed", "other"),
        *("payment_disputed", "over_limit", "such", "order", "item", "wrong", "unknown", "tool", "first", "done"),
        *("already", "the", "allocate", "every", "price"),
        *shop.ITEMS,
        *shop.STREETS,
        *shop.POSTCODES,
        *shop.HOUSE_NUMBERS,
        *range(1, shop.MAX_DAYS + 1),
        *prices,
        *sorted({first + second for first in prices for second in prices}),
        *shop.ID_LETTERS,
        *(f"##{number:02}" for number in range(100)),
        *(f"##{letter}" for letter in shop.ID_LETTERS),
    ]
    return list(dict.fromkeys(map(str, words)))


_SPLIT_STEPS = ("split_order", "allocate_item", "dispatch_parcel", "send_delay_notice")
WORDINGS = {
    "natural": Wording(
        system_prompt=Path(__file__).with_name("policy.md").read_text(encoding="utf-8").strip(),
        fact_cues={"postcode": ("post code", "postal code", "zip"), "address": ("where",)},
        action_words={
            "cancel_order": ("stop",),
            "change_address": ("redirect", "send address", "send street", "deliver address", "deliver street"),
            "dispatch_parcel": ("send order", "send item", "send stock", "send available", "send part", "send package"),
            "send_delay_notice": ("notify", "send notification"),
        },
        consent_covers={"split_order": _SPLIT_STEPS, "dispatch_parcel": _SPLIT_STEPS},
    ),
    "compact": Wording(
        render_result=_as_words,
        fact="{name} {value}",
        yes="yes",
        no="no",
        idle="thanks",
        confirm_cues=("confirm", "shall i", "would you like"),  # the last two are for the tickets' own solutions
        vocabulary=_vocabulary(),
    ),
}
