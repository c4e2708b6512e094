"""The forms of a verb, and the verbs that mean the same deed."""

import re
from functools import cache
from typing import Literal

from .clauses import AUXILIARIES, Words, word_set

Form = Literal["base", "past", "ing", "noun"]

_SYNONYMS = (
    "cancel void annul revoke terminate",
    "refund reimburse repay",
    "exchange swap replace",
    "repair fix mend",
    "change update modify amend edit alter correct adjust switch set",
    "send ship dispatch despatch mail email post",
    "book reserve schedule arrange",
    "renew extend prolong",
    "delete remove erase",
    "split divide",
    "allocate assign",
    "notify inform",
    "transfer escalate",
    "decline refuse reject deny",
    "redirect reroute",
    "block freeze",
)
FAMILIES = {verb: verbs for line in _SYNONYMS for verbs in [tuple(line.split())] for verb in verbs}
VAGUE = word_set(
    "change update modify amend edit alter correct adjust switch set send ship mail email post book schedule arrange "
    "add create make put place give issue process open close end start finish pay apply move mark use inform verify "
    "submit record log run do take fix"
)
"""These name a deed only together with its object."""
LOOKUPS = word_set("get find list read search look lookup fetch show view check calculate think say query count")
COMPLETIONS = word_set(
    "issue process book complete arrange schedule make do initiate start submit create place approve confirm "
    "finalize finalise register send give grant apply handle sort organise organize authorize authorise finish "
    "execute raise file open request pay credit"
)
"""With the noun of a deed, these report it: a refund is issued, a return is booked."""

_IRREGULAR = {
    "send": "sent",
    "pay": "paid",
    "repay": "repaid",
    "make": "made",
    "do": "did done",
    "give": "gave given",
    "take": "took taken",
    "freeze": "froze frozen",
    "buy": "bought",
    "sell": "sold",
    "hold": "held",
    "lend": "lent",
    "write": "wrote written",
    "withdraw": "withdrew withdrawn",
    "run": "ran",
}
UNCHANGED_IN_THE_PAST = word_set("split set reset put cut shut")
_PHRASAL = {("call", "off"): "cancel", ("send", "back"): "return", ("ship", "back"): "return"}
_PHRASAL |= {("take", "back"): "return", ("pay", "back"): "refund", ("credit", "back"): "refund"}
_PARTICLE_REACH = 6


def family(verb: str) -> str:
    return FAMILIES.get(verb, (verb,))[0]


@cache
def forms(verb: str) -> dict[str, Form]:
    """More than English has, which does no harm: nobody writes the others."""
    stems = {verb.removesuffix("e"), verb + verb[-1], verb[:-1] + "i" if verb.endswith("y") else verb}
    found: dict[str, Form] = {}
    for stem in stems:
        found |= {stem + ending: "noun" for ending in ("ation", "ion", "ment", "ement", "al", "cation")}
        found |= {stem + "ed": "past", stem + "ing": "ing"}
    found |= dict.fromkeys(_IRREGULAR.get(verb, "").split(), "past")
    return found | {verb: "base", verb + "s": "noun"}


def participle(verb: str) -> str:
    if verb in _IRREGULAR or verb in UNCHANGED_IN_THE_PAST:
        return _IRREGULAR.get(verb, verb).split()[-1]
    if re.search("[^aeiou]y$", verb):
        return verb[:-1] + "ied"
    doubles = re.fullmatch("[^aeiou]+[aeiou][^aeiouwxy]|cancel|transfer|submit", verb)
    return (verb + verb[-1] if doubles else verb.removesuffix("e")) + "ed"


def singular(noun: str) -> str:
    if noun.endswith(("sses", "ies")):
        return noun[:-2] if noun.endswith("sses") else noun[:-3] + "y"
    return noun if noun.endswith("ss") else noun.removesuffix("s")


def without_particles(words: Words) -> Words:
    """ "called it off" becomes "cancelled it", and "money back" becomes "refund"."""
    if "back" not in words and "off" not in words:
        return words
    joined: list[str] = []
    for word in words:
        reach = range(len(joined) - 1, max(-1, len(joined) - 1 - _PARTICLE_REACH), -1)
        found = [
            (place, meaning, form)
            for (verb, particle), meaning in _PHRASAL.items()
            if particle == word
            for place in reach
            if (form := forms(verb).get(joined[place]))
        ]
        if found:
            place, meaning, form = found[0]
            meaning = "refund" if {"money", "payment", "amount"} & set(joined) else meaning
            joined[place] = meaning + {"past": "ed", "ing": "ing"}.get(form, "")
        elif word == "back" and "money" in joined[-3:]:
            place = len(joined) - 1 - joined[::-1].index("money")
            joined[place] = "refund"
            if AUXILIARIES.intersection(joined[place:]):
                joined.append("underway")
        else:
            joined.append(word)
    return tuple(joined)
