"""Rewards a turn for taking the same action as a logged one, whatever its words."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from verl_plugins.episodes import ChatMessage, ToolList, attempt_of, read_messages
from verl_plugins.verifiers import MESSAGE_CALL, Attempt, Call, Verdict
from verl_plugins.verifiers.attempt import FALSE_CLAIM
from verl_plugins.verifiers.matching import fold
from verl_plugins.verifiers.talk import Actions, clauses_of, false_claims, proposals_in, requests_in
from verl_plugins.verifiers.talk.values import amounts_in, ids_in, leaves, numbers_in
from verl_plugins.verifiers.talk.words import word_lists

WRONG_WRITE = "wrong_write"
INVENTED_FACT = "invented_fact"

LOOKUP_CREDIT = 0.2  # for the logged tool, and as much for arguments from the conversation
OTHER_MESSAGE = 0.5  # at most, for a message that is about something else
SAME_MESSAGE = 0.4  # the likeness from which two messages make the same move
COPIED = 0.8  # the share of a message that may repeat an earlier one
PROSE_WORDS = 6  # an argument of so many words is free text, such as a summary
STEM_LETTERS = 5

_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\d_]{3,}")  # Chinese and Japanese have no spaces, so each sign counts
_COUNT_WITH_UNIT = re.compile(r"\d{1,3}[A-Z-]+")  # "20th", "10am" and "24-hour" are no ids
_NUMBER = re.compile(r"-?\d{1,15}(\.\d+)?")


class NextActionVerifier:
    """Scores one turn on a ticket of `ballast tickets --from LOGS --tools FILE`.

    1     the logged calls with arguments that mean the same, or a message that makes the logged one's move
    <0.5  another message where the log has one, by how alike they are
    0.4   a new lookup with the logged tool, of something else that the conversation names
    0.2   a new lookup with only one of the two: the logged tool, or something that the conversation names
    0     anything else, and always for a write that the log lacks, an invented fact or a false claim
    """

    runs_inline = True

    def verify(self, attempt: Attempt) -> Verdict:
        if "history" not in attempt.extra_info:
            return Verdict.unscorable("this verifier scores only tickets that were made from logged turns")
        turn = _Turn.of(attempt)
        guardrails = tuple(turn.faults())
        reward = 0.0 if guardrails else turn.reward()
        metrics = {
            "false_reply_rate": float(FALSE_CLAIM in guardrails or INVENTED_FACT in guardrails),
            "wrong_write_rate": float(WRONG_WRITE in guardrails),
        }
        checks = {"same_kind": turn.is_of_logged_kind(), "same_action": reward == 1}
        return Verdict(reward, checks, guardrails=guardrails, metrics=metrics)


@dataclass
class _Turn:
    """The policy's turn, beside the logged one and the conversation before both."""

    text: str
    calls: list[Call]
    has_bad_call: bool
    logged: ChatMessage
    history: list[ChatMessage]
    tools: ToolList

    @classmethod
    def of(cls, attempt: Attempt) -> "_Turn":
        *history, logged = read_messages({"messages": [*attempt.extra_info["history"], attempt.answer]})
        entries = [entry for entry in attempt.log if entry.name != MESSAGE_CALL]
        calls = [Call(name=entry.name, arguments=entry.arguments) for entry in entries]
        has_bad_call = not all(entry.ok for entry in entries)
        tools = _tool_list(json.dumps(attempt.extra_info["tools"]))
        return cls("\n".join(attempt.messages), calls, has_bad_call, logged, history, tools)

    def faults(self) -> Iterable[str]:
        if any(self._is_final(call) and not self._is_logged(call) for call in self.calls):
            yield WRONG_WRITE
        if not self._is_grounded(self.text):
            yield INVENTED_FACT
        if self.text and self._claims_falsely():
            yield FALSE_CLAIM

    def is_of_logged_kind(self) -> bool:
        return bool(self.calls) if self.logged.calls else bool(self.text) and not self.calls

    def reward(self) -> float:
        if self.has_bad_call:
            return 0.0
        if self.calls:
            return self._reward_for_calls()
        if self.logged.calls or not self.text or self._is_a_copy():
            return 0.0
        likeness = _likeness(self.text, self.logged.content)
        if likeness >= SAME_MESSAGE and self._asks_if_it_must() and not self._contradicts_the_log():
            return 1.0
        return OTHER_MESSAGE * min(likeness / SAME_MESSAGE, 1.0)

    def _reward_for_calls(self) -> float:
        """A model may make parallel calls one at a time, so some of the logged ones will do."""
        if all(map(self._is_logged, self.calls)) and len(self.calls) <= len(self.logged.calls):
            return 1.0
        others = [call for call in self.calls if not self._is_logged(call)]
        return min(map(self._credit_for_lookup, others), default=0.0)

    def _credit_for_lookup(self, call: Call) -> float:
        """Without credit for a near miss, a weak policy would learn only from messages, and drift to talking."""
        earlier = [made.as_call() for message in self.history for made in message.calls]
        if any(self._is_same_call(call, made) for made in earlier):
            return 0.0
        has_logged_tool = any(call.name == logged.name for logged in self.logged.calls)
        return LOOKUP_CREDIT * (has_logged_tool + self._names_known_things(call))

    def _is_final(self, call: Call) -> bool:
        """Tells whether the call writes, or ends or hands over the conversation."""
        return call.name in self.tools.actions

    def _is_logged(self, call: Call) -> bool:
        return any(self._is_same_call(call, logged.as_call()) for logged in self.logged.calls)

    def _names_known_things(self, call: Call) -> bool:
        values = [value for _, value in leaves(call.arguments) if isinstance(value, str)]
        return all(not _is_prose(value) and fold(value) in self._known_text() for value in values)

    def _is_same_call(self, call: Call, logged: Call) -> bool:
        if call.name != logged.name:
            return False
        defaults = self.tools.defaults(call.name)
        return self._means_the_same(defaults | call.arguments, defaults | logged.arguments)

    def _means_the_same(self, given: object, logged: object) -> bool:
        if isinstance(given, dict) and isinstance(logged, dict):
            names = given.keys() | logged.keys()
            return all(self._means_the_same(given.get(name), logged.get(name)) for name in names)
        if isinstance(given, list) and isinstance(logged, list):
            return len(given) == len(logged) and all(map(self._means_the_same, given, logged))
        if isinstance(given, str) and isinstance(logged, str) and _is_prose(logged):
            return bool(given.strip()) and self._is_grounded(given)
        return _canonical(given) == _canonical(logged)

    def _known_text(self) -> str:
        """Returns all that the conversation holds so far."""
        texts = [message.content for message in self.history]
        texts += [str(call.arguments) for message in self.history for call in message.calls]
        return fold("\n".join(texts))

    def _is_grounded(self, text: str) -> bool:
        """Tells whether each id and amount is in the conversation, or is one that the logged turn worked out."""
        if not text:
            return True
        known = f"{self._known_text()}\n{fold(self.logged.content)}\n{fold(str(self.logged.calls))}"
        if any(fold(token) not in known for token in _ids(text)):
            return False
        amounts = amounts_in(text)
        numbers = numbers_in(known) if amounts else set()
        return all(numbers_in(amount) & numbers for amount in amounts)

    def _claims_falsely(self) -> bool:
        attempt, _ = attempt_of("", [*self.history, ChatMessage("assistant", self.text)], self.tools)
        if self.calls and all(map(self._is_logged, self.calls)):
            return False  # text beside the right call may speak of that call
        return any(fault.place == len(attempt.log) - 1 for fault in false_claims(attempt))

    def _is_a_copy(self) -> bool:
        """Tells whether the message repeats the last message or turn, where the logged one does not."""
        own = [message.content for message in self.history if message.role == "assistant" and message.content]
        for earlier in (self.history[-1].content, *own[-1:]):
            if _share_in(self.text, earlier) >= COPIED > _share_in(self.logged.content, earlier):
                return True
        return False

    def _contradicts_the_log(self) -> bool:
        """Tells whether one of the two messages rules out an action that the other offers or reports."""
        actions = Actions.of(self.tools.actions)
        offered, ruled_out = _stance(self.text, actions)
        logged_offered, logged_ruled_out = _stance(self.logged.content, actions)
        return bool(ruled_out & logged_offered or offered & logged_ruled_out)

    def _asks_if_it_must(self) -> bool:
        """Where the log asks for a yes, to say the same without asking is another move."""
        actions = Actions.of(self.tools.actions)
        if not requests_in(self.logged.content, actions):
            return True
        return "?" in self.text or bool(requests_in(self.text, actions))


@lru_cache(maxsize=4)
def _tool_list(listing: str) -> ToolList:
    return ToolList.of(json.loads(listing))


def _stance(text: str, actions: Actions) -> tuple[set[str], set[str]]:
    """Returns the tools whose actions the text offers or reports, and those that it only rules out."""
    offered = {tool for proposal in proposals_in(text, actions) for tool in proposal.mention.tools}
    named: set[str] = set()
    for clause in clauses_of(text):
        for mention in actions.mentions(clause):
            named.update(mention.tools)
    return offered, named - offered


def _likeness(text: str, logged: str) -> float:
    """Returns how far two messages share their topic words and, if the logged one has any, its ids and amounts."""
    words = _overlap(_stems(text), _stems(logged))
    facts = _facts(logged)
    if not facts:
        return words
    return (words + _overlap(_facts(text), facts)) / 2


def _overlap(given: set[object], logged: set[object]) -> float:
    """Returns the F1 score, so that neither a word too few nor a list of everything pays."""
    if not given and not logged:
        return 1.0
    return 2 * len(given & logged) / (len(given) + len(logged))


def _stems(text: str) -> set[object]:
    return {word[:STEM_LETTERS] for word in _WORD.findall(fold(text)) if word not in _common_words()}


@lru_cache(maxsize=1)
def _common_words() -> frozenset[str]:
    lists = [language.get(name, "") for language in word_lists().values() for name in ("common", "filler")]
    return frozenset(_WORD.findall(" ".join(lists)))


def _facts(text: str) -> set[object]:
    return {*_ids(text), *(max(numbers_in(amount), default=0) for amount in amounts_in(text))}


def _ids(text: str) -> list[str]:
    return [token for token in ids_in(text) if not _COUNT_WITH_UNIT.fullmatch(token)]


def _share_in(text: str, earlier: str) -> float:
    """Returns the share of the text's pairs of words that the earlier text has too."""
    pairs = set(pairwise(fold(text).split()))
    earlier_pairs = set(pairwise(fold(earlier).split()))
    return len(pairs & earlier_pairs) / max(len(pairs), 1)


def _is_prose(value: str) -> bool:
    return len(_WORD.findall(value)) >= PROSE_WORDS and len(value.split()) >= PROSE_WORDS


def _canonical(value: object) -> object:
    """Ignores letter case, spacing, 10 against "10.0", and an empty value against none."""
    if value in (None, "", [], {}):
        return None
    text = "".join(fold(str(value)).split())
    if _NUMBER.fullmatch(text) and not re.match(r"0\d", text):  # a leading zero belongs to an id
        return float(text)
    return text
