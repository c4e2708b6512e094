"""What an episode needs from a model: tokens for messages, actions for tokens, and tokens from the policy."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

Message = dict[str, Any]


@dataclass(frozen=True)
class ParsedCall:
    start: int  # its tokens within the turn
    end: int
    name: str = ""
    arguments: object = None
    error: str | None = None


@dataclass(frozen=True)
class Turn:
    raw: str  # everything that was generated; unfinished thinking always shows its opening tag
    message: str  # what the customer would read: no reasoning, no calls
    calls: list[ParsedCall]
    complete: bool  # it ended on a stop token


class EpisodeTokenizer(Protocol):
    def encode_prompt(self, messages: list[Message]) -> list[int]: ...

    def encode_observations(self, last_token: int, messages: list[Message]) -> list[int]: ...

    def encode_turn(self, text: str) -> list[int]: ...

    async def decode_turn(self, token_ids: list[int]) -> Turn: ...


Generate = Callable[[list[int], int], Awaitable[tuple[list[int], list[float]]]]
"""(all tokens so far, most new tokens) to the sampled tokens and their log-probs."""
