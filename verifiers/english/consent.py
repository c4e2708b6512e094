"""Finds what a message asks consent for, and whether an answer gives it."""

import re
from functools import lru_cache

from .actions import Actions, Mention
from .claims import NOT_THE_DEED, claims_in, is_denied
from .clauses import (
    ADVERBS,
    BE,
    DETERMINERS,
    MODALS,
    NEGATIONS,
    PREPOSITIONS,
    PRONOUNS,
    QUESTION_WORDS,
    Clause,
    clauses_of,
    word_set,
)
from .verbs import family

MAX_DEEDS = 3  # in one request: a list of everything that the agent could do names nothing

_FINE = r"(ok|okay|alright|all right|fine|good|acceptable|correct|right|agreed|happy|sure|certain|ready|comfortable)"
_PERMISSION = r"(confirmation|permission|consent|approval|authori[sz]ation|agreement|ok|okay|yes|proceed|green light)"
_QUESTION = re.compile(
    r"((shall|should|may|can|could) (i|we)(?! (have|get|take) (your|the))"
    r"|(would|do) you (still |really )?(like|want|wish|prefer|agree|approve|accept"
    rf"|consent|confirm|authori[sz]e|mind)|(do|can|may) (i|we) (have|get) your {_PERMISSION}"
    rf"|((are|would) you|(is|would|will) (it|that|this|everything))( be)?( all)? {_FINE}"
    rf"|(does|would|will) (that|this|it) (work|suit|sound {_FINE})|(you )?(want|would like)|(sounds? )?{_FINE}"
    r"|(how|what) about|proceed|continue)\b"
)
_POLITELY = r"((please|kindly|just|simply|(can|could|would|will) you|(i|we) (\w+ )?need you to) )*"
_BIDDING = re.compile(
    rf"{_POLITELY}(confirm|approve|(reply|respond|answer|say|type|write|send|text)( back| me)?( with)?( a)? "
    rf"(yes|confirm|ok|the word)|(let (me|us) know|tell me)$|give (me|us) (the|your) {_PERMISSION})\b"
    rf"|((i|we) (\w+ ){{0,2}}(need|require|await|waiting for)|all (i|we) need is) (your|a) (\w+ )?{_PERMISSION}\b"
    rf"|with your {_PERMISSION}\b"
)
_IF_AGREED = re.compile(rf"you (confirm|agree|approve|say yes|reply yes|give the proceed)\b|(that|this) is {_FINE}")
_EMPTY = (PRONOUNS | ADVERBS | DETERMINERS | PREPOSITIONS | MODALS | BE) | word_set(
    "i me we us you do so proceed continue go forward move carry on ahead like want wish would ok okay fine correct "
    "right happy confirm yes agree approve action plan above details change changes replying saying reply sure "
    "process arrange book issue start complete"
)
"""A request made only of these points back at what the message proposed."""
_TALK = word_set(
    "know check explain tell look see hear read find learn understand discuss information ask remind why how "
    "eligible qualify think consider review keep avoid instead rather than"
)


@lru_cache(maxsize=4096)
def requested(text: str, actions: Actions) -> frozenset[str] | None:
    """The tools that a yes to this message allows: none if it names no deed, and None if it asks for no consent."""
    read = actions.read(text)
    done = {family(claim.verb) for claim in claims_in(text, actions)}
    asked: list[Mention] = []
    offered: list[Mention] = []
    points_back = within = False
    previous: list[Mention] = []
    for place, (clause, mentions) in enumerate(read):
        following = read[place + 1][0] if place + 1 < len(read) else None
        follows = following if following and following.sentence == clause.sentence else None
        live = [each for each in mentions if family(each.verb) not in done and _is_proposed(each, clause)]
        if clause.joint == "or" and mentions:
            if not previous and place and read[place - 1][1]:  # "I cannot cancel it or change it"
                live = []
            elif live and previous and live[0].tools != previous[-1].tools and not (follows and follows.conditional):
                return frozenset()  # a yes does not answer a choice
        is_bare = clause.asks and bool(live) and (live[0].place, live[0].form) == (0, "base")  # "Cancel it?"
        start = 0 if is_bare else _end_of_asking(clause, follows)
        if start is not None:
            rest = clause.words[start:]
            if "confirm" in clause.words[:start] and live and not _EMPTY.issuperset(_lead_in(clause, start, live[0])):
                live = []  # "confirm the number of the order to cancel"
            within = bool(live) or _EMPTY.issuperset(rest)
            points_back |= within and not live
            asked += live
        elif within and clause.joint in ("and", "or", "if", "whether", "so", "before", ","):
            if clause.conditional and clause.joint != "before" and not live and not _is_about_going_on(clause):
                points_back = points_back and bool(previous)  # "let me know if you need anything else"
            (asked if asked and clause.asks else offered).extend(live)
        else:
            within = False
            if not clause.asks:
                offered += live
        previous = live
    if not asked and not points_back:
        return None
    named = asked or offered
    named = [each for each in named if each.exact] or named
    if len({family(each.verb) for each in named}) > MAX_DEEDS:
        return frozenset()
    return frozenset(tool for each in named for tool in each.tools)


def _end_of_asking(clause: Clause, follows: Clause | None) -> int | None:
    """How many words at the clause's start make it a request for a yes."""
    text = " ".join(clause.words)
    found = _BIDDING.match(text) or (clause.asks and _QUESTION.match(text))
    found = found or (clause.conditional and _IF_AGREED.match(text))
    if not found or (text.endswith(("know", "tell me")) and not (follows and follows.conditional)):
        return None
    return len(found[0].split())


def _lead_in(clause: Clause, start: int, mention: Mention) -> list[str]:
    words = list(clause.words[start : mention.place])
    is_compound = len(words) == 2 and words[0] == "the"  # "the address change"
    return (
        []
        if is_compound or words[:1] in (["that"], ["you"], ["i"])
        else [w for w in words if w not in ("order", "full", "book")]
    )


def _is_about_going_on(clause: Clause) -> bool:
    return _EMPTY.issuperset(clause.words)


def _is_proposed(mention: Mention, clause: Clause) -> bool:
    before, after = clause.words[: mention.place], clause.words[mention.place + 1 : mention.place + 2]
    if is_denied(clause.words, mention.place) or _TALK.intersection(before) or NOT_THE_DEED.intersection(after):
        return False
    if mention.form != "past" and (NEGATIONS & set(clause.words) - {"no", "without"} or "late" in before):
        return False  # "a refund is not possible", "too late to cancel"
    # Without a word that looks ahead, "it has shipped" is history.
    return mention.form != "past" or bool((MODALS | {"to", "want", "like"}).intersection(before))


_YES = re.compile(
    r"(oh |well )?(yes|yeah|yep|yup|sure|ok|okay|alright|all right|absolutely|definitely|certainly|of course|agreed"
    r"|confirmed|correct|fine|perfect|by all means|i would like that"
    r"|(that|it) (is|would be) (fine|correct|right|ok|okay|great)"
    r"|(that )?(sounds (good|fine|great)|works))\b"
)
_GO_ON = re.compile(r"\b(proceed|do (it|that|so)|please do|go for it|(i|we) (do )?(confirm|agree|approve|accept))\b")
_RESERVATIONS = NEGATIONS | word_set(
    "wait hold stop first later maybe perhaps might unsure instead except only rather actually think leave keep"
)


def agrees(answer: str, declared: bool = False) -> bool:
    """Whether it is a yes with no reservation. `declared`: its writer has marked it as a yes, in whatever words."""
    clauses = clauses_of(answer)
    texts = [" ".join(clause.words) for clause in clauses]
    for clause, text in zip(clauses, texts, strict=True):
        reserved = _RESERVATIONS.intersection(re.sub(r"\b(no longer|not (need|want) it any)", "", text).split())
        if reserved or clause.conditional or clause.joint in ("but", "however", "although", "though"):
            return False
    if any(_GO_ON.search(text) and not clause.asks for clause, text in zip(clauses, texts, strict=True)):
        return True
    # "Yes, my postcode is 68178" answers another question.
    others = [clause for clause, text in zip(clauses, texts, strict=True) if not _YES.match(text) or _informs(clause)]
    if any(_informs(clause) or clause.asks or clause.words[0] in QUESTION_WORDS for clause in others):
        return False
    return declared or bool(texts and _YES.match(texts[0]) and not clauses[0].asks)


def declines(answer: str) -> bool:
    """Whether it opens with a no, and does not go on to agree."""
    words = [word for clause in clauses_of(answer) for word in clause.words]
    return bool(NEGATIONS.union(("no", "nope", "stop")).intersection(words[:2])) and not agrees(answer)


def _informs(clause: Clause) -> bool:
    has_value = any(character.isdigit() for word in clause.words for character in word)
    states = bool({"is", "are"} & set(clause.words))
    return (states and (has_value or "my" in clause.words[:2])) or (has_value and len(clause.words) <= 2)
