"""Finds what a message says has been done."""

from dataclasses import dataclass
from functools import lru_cache

from .actions import Actions, Mention
from .clauses import (
    ADVERBS,
    AUXILIARIES,
    DETERMINERS,
    HAVE,
    MODALS,
    NEGATIONS,
    PREPOSITIONS,
    PRONOUNS,
    SPEAKER,
    Clause,
    Words,
    word_set,
)
from .verbs import COMPLETIONS, UNCHANGED_IN_THE_PAST, VAGUE, forms, singular

_REPORTS = {word for verb in COMPLETIONS for word, form in forms(verb).items() if form == "past"}
_REPORTS |= word_set("complete successful underway succeeded ordered")
_FINISHED = word_set("done completed complete handled sorted resolved processed fulfilled")
_THE_JOB = word_set("it that this everything all request issue problem matter ticket case")
_PASSIVE = word_set("is are was were been got stands")
_UNREAL = word_set(
    "want wants wanted like wish need needs said say says mentioned think thought believe hope suppose imagine "
    "seems appears maybe perhaps check see ask asked tried"
)
_BARE_AFTER = PREPOSITIONS | DETERMINERS | PRONOUNS | ADVERBS
NOT_THE_DEED = word_set("policy policies window period deadline option options terms rules limit eligibility reason")


@dataclass(frozen=True)
class Claim:
    verb: str  # empty, with no tools: the job as a whole, as in "All done."
    tools: frozenset[str]
    by_speaker: bool  # "I have sent it", where "it has been sent" may only describe a record


@lru_cache(maxsize=4096)
def claims_in(text: str, actions: Actions) -> tuple[Claim, ...]:
    claims: list[Claim] = []
    for clause, mentions, words in statements(text, actions):
        shift = len(words) - len(clause.words)
        by_speaker = bool(SPEAKER.intersection(words))
        reports = [place for place, word in enumerate(words) if word in _REPORTS and _is_done(words, place)]
        made = [
            Claim(mention.verb, mention.tools, by_speaker)
            for mention in mentions
            if _is_claimed(mention, words, mention.place + shift, reports)
        ]
        if not mentions and _says_finished(words):
            made.append(Claim("", frozenset(), by_speaker))
        claims += made
    return tuple(claims)


def statements(text: str, actions: Actions) -> list[tuple[Clause, list[Mention], Words]]:
    """The clauses that state a fact, each with the subject and auxiliaries that it shares with the one before."""
    read = actions.read(text)
    waiting = {clause.sentence for clause, _ in read if clause.conditional and not _is_aside(clause)}
    stated = []
    before: Words = ()
    supposed = False
    for clause, mentions in read:
        words = _with_subject(clause, before)
        continues = clause.joint in ("and", "or") and supposed
        supposed = continues or (clause.conditional and not (clause.joint == "after" and _is_past(words)))
        if not (clause.asks or supposed or (clause.sentence in waiting and {"is", "are"} & set(words))):
            stated.append((clause, mentions, words))
        before = words
    return stated


def is_denied(words: Words, place: int) -> bool:
    return bool(NEGATIONS.intersection(words[:place]) or {"nothing", "no", "none"} & set(words[place + 1 : place + 2]))


def _is_aside(clause: Clause) -> bool:
    """In "It is cancelled, write if you need more" the condition is not on the deed."""
    if clause.joint == "until" and len(clause.words) <= 2:  # a date
        return True
    return clause.joint == "if" and bool({"need", "questions", "else", "help"} & set(clause.words))


def _is_past(words: Words) -> bool:
    return not (HAVE | {"is", "are"}).intersection(words)


def _with_subject(clause: Clause, before: Words) -> Words:
    """ "I have checked it and cancelled it": the second clause borrows "I have"."""
    first = next((word for word in clause.words if not _is_adverb(word)), "")
    is_verb = first.endswith("ed") or first in _REPORTS or first in UNCHANGED_IN_THE_PAST
    if clause.joint not in ("and", "or", ",", "but") or not (is_verb or first in AUXILIARIES):
        return clause.words
    shared = AUXILIARIES | SPEAKER | {"not", "you"} if is_verb else SPEAKER
    end = next((place for place, word in enumerate(before) if word in shared), len(before))
    if end == len(before) or (clause.joint == "but" and "not" in before):
        return clause.words
    while end < len(before) and (before[end] in shared or _is_adverb(before[end])):
        end += 1
    return before[max(0, end - 10) : end] + clause.words


def _is_claimed(mention: Mention, words: Words, place: int, reports: list[int]) -> bool:
    if not mention.exact and mention.verb in COMPLETIONS:
        return False
    is_noun = place > 0 and words[place - 1] in DETERMINERS - {"that", "this"}
    if mention.form == "past" or (mention.verb in UNCHANGED_IN_THE_PAST and mention.form == "base" and not is_noun):
        subject = words[place - 3 : place - 1] if place > 2 else words[: max(0, place - 1)]
        return _is_done(words, place) or (
            # "The parcel has shipped" reports the deed; that an order has is its history.
            mention.verb in VAGUE
            and words[place - 1 : place] in (("has",), ("have",))
            and not {"order", "it", "item", "you", "already"} & set(subject)
            and mention.exact
            and "order" not in words
            and not is_denied(words, place)
        )
    if NOT_THE_DEED.intersection(words[place + 1 : place + 2]) or is_denied(words, place):
        return False
    if words[place - 1 : place] == ("to",):
        return words[max(0, place - 2)] == "managed" or words[max(0, place - 3) : place - 1] in (
            ("was", "able"),
            ("were", "able"),
            ("been", "able"),
        )
    if mention.form == "base" and words[max(0, place - 2) : place] in (("i", "did"), ("we", "did")):
        return True
    return not MODALS.intersection(words[:place]) and any(report != place for report in reports)


def _is_done(words: Words, place: int) -> bool:
    """Whether the participle or past tense at this place states a completed deed of the speaker's side."""
    before = [word for word in words[:place] if not _is_adverb(word)]
    if "that" in before[1:-1] and not (_UNREAL | NEGATIONS).intersection(before):  # "I can confirm that ..."
        before = before[before.index("that", 1) + 1 :]
    if is_denied(words, place) or _UNREAL.intersection(before) - ({"see"} if {"can", "will"} & set(words) else set()):
        return False
    group = len(before)
    while group and before[group - 1] in AUXILIARIES | _PASSIVE:
        group -= 1
    subject, auxiliaries = before[:group], before[group:]
    if MODALS.intersection(auxiliaries) or {"be", "being"} & set(auxiliaries) or subject[-1:] == ["to"]:
        return False
    if _PASSIVE.intersection(auxiliaries):
        is_a_rule = auxiliaries == ["are"] and subject and not (DETERMINERS | {"you", "they"}).intersection(subject)
        return not is_a_rule and not {"only", "usually", "normally", "typically"} & set(words)
    if subject and subject[-1] in SPEAKER:
        return True
    if auxiliaries:
        return words[place] == "succeeded" or not subject
    # A headline, such as "Order cancelled." but not "the cancelled order".
    after = words[place + 1 : place + 2]
    if AUXILIARIES.intersection(words) or "you" in subject or (subject and subject[-1] in DETERMINERS):
        return False
    if words[place] in UNCHANGED_IN_THE_PAST and not subject:
        return False
    return not after or after[0] in _BARE_AFTER or _is_adverb(after[0])


def _says_finished(words: Words) -> bool:
    for place, word in enumerate(words):
        if word in _FINISHED and _is_done(words, place):
            others = {singular(each) for each in words if each not in AUXILIARIES and not _is_adverb(each)}
            topic = others - {singular(word)} - DETERMINERS - SPEAKER - PREPOSITIONS - {"you", "thi"}
            if topic <= _THE_JOB:
                return True
    return False


def _is_adverb(word: str) -> bool:
    return word in ADVERBS or word.endswith("ly")
