"""Splits a message into clauses, each with its mood."""

import re
from dataclasses import dataclass
from functools import lru_cache

Words = tuple[str, ...]


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


MODALS = word_set("will would shall should can could may might must")
BE = word_set("am is are was were be been being")
HAVE = word_set("have has had")
AUXILIARIES = MODALS | BE | HAVE | word_set("do does did")
SPEAKER = word_set("i we")
DETERMINERS = word_set("a an the your my our their its this that these those any each every both")
PRONOUNS = word_set("it them this that these those everything")
PREPOSITIONS = word_set("to for of from on in into at by with about as under per via")
NEGATIONS = word_set("not never no nothing none neither nor unable without impossible ineligible failed nobody")
QUESTION_WORDS = word_set("what which who whom whose where why how when")
CONDITIONS = word_set("if once when whenever until unless whether before after provided assuming")
ADVERBS = word_set("now just already also then indeed still all both today ahead right hereby therefore please again")
_JOINERS = CONDITIONS | word_set("and or but so because since although though while however")
_SUBJECTS = SPEAKER | DETERMINERS | PRONOUNS | word_set("you there")

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\b(can't|cannot)", "can not"),
        (r"\bwon't", "will not"),
        (r"n't\b", " not"),
        (r"'ll\b", " will"),
        (r"'ve\b", " have"),
        (r"'m\b", " am"),
        (r"'re\b", " are"),
        (r"'d\b", " would"),
        (r"\blet's", "let us"),
        (r"'s(?= (been|gone)\b)", " has"),
        (r"\b(it|that|there|here|what|everything|all)'s", r"\1 is"),
        (r"'s(?= (now |all )?(\w+ed|done|on)\b)", " is"),
        (r"'s\b", ""),
        # These hold a negation, a condition or a joint that has no bearing on what follows.
        (r"\b(no (problem|worries|need to worry)|(do )?not (to )?worry|not only|after all|once again|at once)\b", ","),
        (r"\b(at |with )?no (extra |additional )?(cost|charge|fee)\b", "free"),
        (r"\b(went|gone) ahead and\b", ""),
        (r"\bgo ahead and\b", "proceed to"),
        (r"\bgo[- ]ahead\b", "proceed"),
        (r"\b(as soon as|the moment)\b", "once"),
        (r"\b(as long as|so long as|in case|on condition)\b", "if"),
        (r"\bnow that\b", "since"),
        (r"\by(es)? ?(/|or) ?no?\b", ", reply yes"),
        (r"\bon (its|the|their) way\b", "underway"),
        (r"\b(parcel|package|shipment) is (now |already )?underway\b", r"\1 has been sent"),
        (r"\byou are all set\b(?! (to|for)\b)", "it is all done"),
        (r"\bis now (?=\d)", "has been changed to "),
        (r"\bcredited\b", "refunded"),
        (r"\btaken care of\b|\btook care of\b|\bdealt with\b", "handled"),
        (r"\b(went|gone) through\b", "is completed"),
        (r"\b(put through|carried out|set up)\b", "arranged"),
    )
]
_TOKEN = re.compile(r"[^\W_]+(?:[.,]\d+)*|[.!?\n]+|[,;:()—–]| - ")  # noqa: RUF001
MAX_CLAUSE_WORDS = 60  # keeps the work linear in a message that never ends a sentence


@dataclass(frozen=True)
class Clause:
    words: Words
    joint: str  # the conjunction or mark that opens it; empty at the start of a sentence
    asks: bool
    sentence: int

    @property
    def conditional(self) -> bool:
        return self.joint in CONDITIONS


def words_of(text: str) -> list[str]:
    text = text.casefold().replace("’", "'")  # noqa: RUF001
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _TOKEN.findall(text)


@lru_cache(maxsize=4096)
def clauses_of(text: str) -> tuple[Clause, ...]:
    clauses: list[Clause] = []
    parts: list[tuple[str, list[str]]] = [("", [])]
    for token in [*words_of(text), "."]:
        joint, words = parts[-1]
        if token[0] in ".!?\n":
            clauses += _sentence([(j, tuple(w)) for j, w in parts if w], "?" in token, len(clauses))
            parts = [("", [])]
        elif token in _JOINERS or not token[0].isalnum():
            if words:
                parts.append((token, []))
            elif token in _JOINERS and joint not in CONDITIONS:
                parts[-1] = (token, [])
        elif len(words) < MAX_CLAUSE_WORDS:
            words.append(token)
        else:
            parts.append((",", [token]))
    return tuple(clauses)


def _sentence(parts: list[tuple[str, Words]], question_mark: bool, number: int) -> list[Clause]:
    """In "It is done, is that all?" only the second clause asks; in "It is done?" the mark alone does."""
    opens = [_opens_question(joint, words, question_mark) for joint, words in parts]
    if question_mark and parts and not any(opens):
        is_tag = len(parts) > 1 and len(parts[-1][1]) <= 3
        opens[-1 if is_tag else 0] = True
    clauses, asks = [], False
    for (joint, words), opened in zip(parts, opens, strict=True):
        asks = opened or (asks and joint not in ("since", "because", ";"))
        clauses.append(Clause(words, joint, asks, number))
    return clauses


def _opens_question(joint: str, words: Words, question_mark: bool) -> bool:
    if words[0] in QUESTION_WORDS:
        return question_mark and not (words[0] == "which" and joint == ",")
    inverted = words[0] in AUXILIARIES and len(words) > 1 and words[1] in _SUBJECTS
    return inverted and (question_mark or (words[1] in ("i", "we", "you") and joint != "and"))
