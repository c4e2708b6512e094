"""Conversations to learn from, and their tokens exactly as an episode would have had them."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..episodes.formats import write_call
from ..episodes.protocols import EpisodeTokenizer, Message
from ..errors import BadInput
from ..files import parse_json, read_jsonl
from ..settings import CallFormat
from ..verifiers import Call
from ..verifiers.thinking import END_THINK, THINK

Example = tuple[list[int], list[int]]  # token ids, and 1 on those to learn
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


@dataclass(frozen=True)
class ChatTurn:
    role: str
    content: str = ""
    calls: list[Call] = field(default_factory=list)
    learnt: bool = True  # only the assistant's turns ever are

    def text(self, call_format: CallFormat) -> str:
        return "\n".join(filter(None, [self.content, *(write_call(call, call_format) for call in self.calls)]))


Chat = list[ChatTurn]


def tokenise(chat: Chat, codec: EpisodeTokenizer, call_format: CallFormat, system_prompt: str = "") -> Example:
    """A chat without a system message gets the domain's, as every episode will."""
    if system_prompt and chat[0].role != "system":
        chat = [ChatTurn("system", system_prompt), *chat]
    ids: list[int] = []
    mask: list[int] = []
    for is_assistant, run in itertools.groupby(chat, key=lambda turn: turn.role == "assistant"):
        turns = list(run)
        if is_assistant:
            text = "\n".join(turn.text(call_format) for turn in turns)
            if getattr(codec, "opens_thinking", False):  # or it would learn to act inside its thinking, to no effect
                text = text.removeprefix(THINK).lstrip() if END_THINK in text else f"{END_THINK}\n\n{text}"
            tokens = codec.encode_turn(text)
        else:
            messages: list[Message] = [{"role": turn.role, "content": turn.content} for turn in turns]
            tokens = codec.encode_observations(ids[-1], messages) if ids else codec.encode_prompt(messages)
        ids += tokens
        mask += [int(is_assistant and all(turn.learnt for turn in turns))] * len(tokens)
    end = len(mask) - mask[::-1].index(1) if 1 in mask else len(mask)
    return ids[:end], mask[:end]


def read_chats(path: Path) -> list[Chat]:
    """OpenAI's fine-tuning format: {"messages": [...]} a line. Raises one BadInput that lists every bad line."""
    problems: list[str] = []
    chats = []
    for place, row in read_jsonl(path, problems):
        try:
            chats.append(_chat(row))
        except ValueError as error:
            problems.append(f"{place}: {error}")
    if problems or not chats:
        raise BadInput("\n".join(problems[:100]) or f"{path}: holds no conversations")
    return chats


def _chat(row: dict[str, Any]) -> Chat:
    if not isinstance(row.get("messages"), list):
        raise ValueError('a line needs "messages", a list')
    chat = []
    for number, message in enumerate(row["messages"], start=1):
        try:
            chat.append(_turn(message))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = error if type(error) is ValueError else "not an OpenAI chat message"
            raise ValueError(f"message {number}: {cause}") from None
    if not any(turn.role == "assistant" and turn.learnt for turn in chat):
        raise ValueError("there is no assistant message to learn from")
    if chat[0].role == "assistant":
        raise ValueError("a conversation starts with a system or user message")
    return chat


def _turn(message: Message) -> ChatTurn:
    if (role := _ROLES.get(message["role"].strip().lower())) is None:
        raise ValueError(f"unknown role {message['role']!r:.40}")
    content = message.get("content") or ""
    if not isinstance(content, str):
        if any(part["type"] != "text" for part in content):
            raise ValueError("only text content can be learnt from")
        content = "".join(part["text"] for part in content)
    calls = []
    for function in (call["function"] for call in message.get("tool_calls") or ()):
        arguments = function.get("arguments") or {}
        calls.append(
            Call(name=function["name"], arguments=parse_json(arguments) if isinstance(arguments, str) else arguments)
        )
    return ChatTurn(role, content, calls, learnt=message.get("weight", 1) != 0)
