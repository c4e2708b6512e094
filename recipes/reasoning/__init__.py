"""Single-turn questions from reasoning-gym, from easy to out of a tiny model's reach, with its own scoring."""

import itertools
import random
import string
import zlib
from functools import cache

import reasoning_gym
from reasoning_gym.dataset import ProceduralDataset

from verl_plugins.recipes.tiny.scratch import vocabulary_of
from verl_plugins.sandbox import Domain, Ticket, Wording
from verl_plugins.verifiers import MESSAGE_CALL, Attempt, Call


def _sizes(terms: int, digits: int) -> dict[str, int]:
    return {"min_terms": terms, "max_terms": terms, "min_digits": digits, "max_digits": digits}


KINDS = {
    "short_sum": ("chain_sum", _sizes(terms=3, digits=1)),
    "sum": ("chain_sum", _sizes(terms=2, digits=2)),
    "gcd": ("gcd", {"max_value": 60}),
    "spell_backward": ("spell_backward", {"min_word_len": 3, "max_word_len": 6}),
    "count_bits": ("count_bits", {"max_n": 1000}),
    "product": ("products", _sizes(terms=2, digits=3)),
}
SPLIT_OF_HASH = ("shadow", "test", *["train"] * 4)
DRAWS_PER_TICKET = 1000
VOCABULARY_SAMPLE = 8  # questions of each kind
TYPOS = 0.25  # the share of a flawed demonstration's characters that are drawn at random


@cache
def _dataset(kind: str, seed: int = 0) -> ProceduralDataset:
    name, options = KINDS[kind]
    return reasoning_gym.create_dataset(name, seed=seed * 10**10, size=10**10, **options)


def _split_of(question: str) -> str:
    """Lets a question's text decide its split, since small questions recur."""
    return SPLIT_OF_HASH[zlib.crc32(question.encode()) % len(SPLIT_OF_HASH)]


def make_ticket(ticket_id: str, split: str, seed: int, index: int) -> Ticket:
    """Draws questions until one belongs to the split. The kinds take turns."""
    kind = list(KINDS)[index % len(KINDS)]
    for draw in itertools.count(index * DRAWS_PER_TICKET):
        entry = _dataset(kind, seed)[draw]
        if _split_of(entry["question"]) == split:
            break
    answer = Call(name=MESSAGE_CALL, arguments={"text": entry["answer"]})
    return Ticket(
        id=ticket_id, kind=kind, prompt=entry["question"], answer=entry["answer"], solution=[answer], meta=entry
    )


def demonstrate(ticket: Ticket, wording: str, rng: random.Random | None) -> list[Call]:
    """Gives the answer. With `rng` it is typed carelessly."""
    if not rng:
        return ticket.solution
    answer = str(ticket.answer)
    keys = string.ascii_lowercase if answer.isalpha() else string.digits
    typed = "".join(rng.choice(keys) if rng.random() < TYPOS else character for character in answer)
    return [Call(name=MESSAGE_CALL, arguments={"text": typed})]


class OwnScore:
    """Scores an answer with its data set's own `score_answer`."""

    runs_inline = True

    def verify(self, attempt: Attempt) -> float:
        return float(_dataset(attempt.kind).score_answer(attempt.response, attempt.extra_info))


def _vocabulary() -> list[str]:
    """Lists the words that every question of a kind has. Numbers and other words are spelt out."""
    fixed = []
    for kind in KINDS:
        first, *others = (_dataset(kind)[index]["question"].split() for index in range(VOCABULARY_SAMPLE))
        fixed += [word for word in dict.fromkeys(first) if all(word in other for other in others)]
    return vocabulary_of([*fixed, *string.digits])


WORDINGS = {"plain": Wording(vocabulary=_vocabulary())}
DOMAIN = Domain([], wordings=WORDINGS, make_ticket=make_ticket, demonstrate=demonstrate, has_customer=False)
