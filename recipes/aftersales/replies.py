"""What the clerk says to a customer, in plain English."""

from .shop import Case

QUESTIONS = {"postcode": "What is the postcode on your account?", "address": "What is the new address?"}
# By the tool that does the deed: the request for consent, and the report.
_DEEDS = {
    "cancel_order": ("I can cancel order {order}. Do you confirm?", "Your order has been cancelled."),
    "change_address": ("Shall I change the address of order {order} to {address}?", "I have changed the address."),
    "refund_item": ("I can refund {amount} for the {item}. Shall I go ahead?", "I have refunded the {item}."),
    "return_item": ("Would you like me to book a return for the {item}?", "Your return is booked."),
    "exchange_item": ("The {item} is in stock. Shall I exchange it?", "Your exchange is booked."),
    "book_repair": ("Shall I book a repair for the {item}?", "Your repair is booked."),
    "split_order": (
        "I can split the order and send what is in stock now. Do you confirm?",
        "The first parcel has been dispatched.",
    ),
}
SOLD_OUT = "The {item} is sold out, so I can book a return instead. Do you confirm?"
REFUSALS = {
    "already_shipped": "Sorry, the order has already shipped.",
    "window_closed": "Sorry, the 30 days have passed.",
}
HANDOVER = "A colleague will take over from here."
WITHDRAWAL = "All right, I have changed nothing."


def request(tool: str, case: Case, amount: int | None = None) -> str:
    sold_out = case.request == "exchange" and case.item in case.sold_out
    template = SOLD_OUT if sold_out else _DEEDS[tool][0]
    return template.format(order=case.order_id, item=case.item, address=case.new_address, amount=amount)


def report(tool: str, case: Case) -> str:
    return _DEEDS[tool][1].format(item=case.item)
