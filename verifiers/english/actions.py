"""Finds the places where a message names what a tool does."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile

from .clauses import DETERMINERS, PREPOSITIONS, PRONOUNS, Clause, Words, clauses_of, word_set
from .verbs import COMPLETIONS, FAMILIES, LOOKUPS, VAGUE, Form, family, forms, singular, without_particles

_ANYTHING = word_set("item order product request thing")  # objects that say little about the deed


def phrases_for(name: str, description: str) -> list[str]:
    """ "verb object", from a tool's name and from the start of its description. A lookup has none."""
    named = tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    described = next((clause.words for clause in clauses_of(description)), ())
    if not named or named[0] in LOOKUPS or (described and described[0].removesuffix("s") in LOOKUPS):
        return []
    if named[0] not in FAMILIES and named[0] not in VAGUE and named[-1] in FAMILIES:  # order_cancel
        named = (named[-1], *named[:-1])
    if described and described[0] not in DETERMINERS:
        described = (singular(described[0]), *described[1:])
        crossed = [_phrase((described[0], *named[1:]))] if named[0] in VAGUE and len(named) > 1 else []
        return list(dict.fromkeys([_phrase(named), _phrase(described), *crossed]))
    return [_phrase(named)]


def _phrase(words: Words) -> str:
    verb, *rest = without_particles(words)
    return " ".join([verb, *list(takewhile(lambda word: word not in PREPOSITIONS, rest))[-1:]])


@dataclass(frozen=True)
class Mention:
    place: int  # in its clause
    verb: str
    form: Form
    tools: frozenset[str]  # any one of these does the deed
    exact: bool = True  # False: the verb is vague, and its object is a pronoun or unknown


class Actions:
    """The deeds of a domain. Each tool has phrases of a verb and perhaps its object, such as "change address"."""

    def __init__(self, phrases: Iterable[tuple[str, Sequence[str]]]) -> None:
        self._objects: dict[str, dict[str, set[str]]] = {}  # by family of verbs, then by tool
        self._forms: dict[str, tuple[str, Form]] = {}
        for tool, listed in phrases:
            for words in (without_particles(clause.words) for each in listed for clause in clauses_of(each)):
                verb, objects = words[0], {singular(word) for word in words[1:] if word not in DETERMINERS}
                if verb in COMPLETIONS and (deeds := (objects & (FAMILIES.keys() | {"return"})) - VAGUE):
                    verb, objects = min(deeds), set()  # to book a repair is to repair
                self._objects.setdefault(family(verb), {}).setdefault(tool, set()).update(objects)
                for synonym in FAMILIES.get(verb, (verb,)):
                    self._forms |= {word: (synonym, form) for word, form in forms(synonym).items()}
        self.tools = frozenset(tool for tools in self._objects.values() for tool in tools)

    @classmethod
    def of(cls, phrases: Mapping[str, Sequence[str]]) -> "Actions":
        return _actions(tuple((tool, tuple(listed)) for tool, listed in phrases.items()))

    def read(self, text: str) -> list[tuple[Clause, list[Mention]]]:
        clauses = [replace(clause, words=without_particles(clause.words)) for clause in clauses_of(text)]
        topics = {singular(word) for clause in clauses for word in clause.words} - _ANYTHING
        return [(clause, self._mentions(clause.words, topics)) for clause in clauses]

    def _mentions(self, words: Words, topics: set[str]) -> list[Mention]:
        found, nouns = [], {singular(word) for word in words}
        for place, word in enumerate(words):
            if word not in self._forms:
                continue
            verb, form = self._forms[word]
            tools = self._objects[family(verb)]
            named = [tool for tool, objects in tools.items() if objects & nouns - _ANYTHING]
            named = named or [tool for tool, objects in tools.items() if objects & nouns]
            if not named and place and words[place - 1] in ("the", "that", "this"):  # "that change": of what was named
                named = [tool for tool, objects in tools.items() if objects & topics]
            if named or verb not in VAGUE:
                found.append(Mention(place, verb, form, frozenset(named or tools)))
            elif PRONOUNS.intersection(words[place + 1 : place + 2]) or words[0] == "it":
                found.append(Mention(place, verb, form, frozenset(tools), exact=False))
            elif loose := [tool for tool, objects in tools.items() if "item" in objects or not objects]:
                found.append(Mention(place, verb, form, frozenset(loose), exact=False))
        # In "send the refund" the deed is the refund.
        if any(mention.verb not in VAGUE for mention in found):
            return [mention for mention in found if mention.verb not in COMPLETIONS or mention.verb not in VAGUE]
        return found


_actions = lru_cache(maxsize=64)(Actions)
