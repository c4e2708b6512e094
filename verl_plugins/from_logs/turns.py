"""A ticket for each decision in a logged conversation: the conversation so far, and what the agent did next.

The file's first line has the tools. Each further line is one conversation in OpenAI's format, with its `id` and
`split`. Every assistant message in it is a ticket, unless it has a `weight` of 0.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from verl_plugins.episodes import (
    GUARDRAILS,
    Chat,
    ChatMessage,
    LoggedConversation,
    Message,
    ToolList,
    assistant_message,
    attempt_of,
    chat_of,
    is_error,
    read_messages,
    results_after,
    tool_message,
)
from verl_plugins.errors import BadInput, ToolError
from verl_plugins.files import read_jsonl, write_whole
from verl_plugins.from_logs.selection import LeftOut, Summary, assign_splits, select
from verl_plugins.sandbox import Domain, Ticket, Tool
from verl_plugins.settings import Settings
from verl_plugins.tickets import SPLITS
from verl_plugins.verifiers import Rubric
from verl_plugins.verifiers.attempt import Record

VERSION = 1
MAX_MESSAGES = 1000  # in one conversation; its tickets' prompts add up to the square of this
_NO_RUBRIC = Rubric()


class TurnDomain(Domain):
    """The domain of logged turns. Its tools only take a call, since an episode is one turn long."""

    def __init__(self, tools: ToolList, max_chars: int | None = None) -> None:
        """A turn is no ticket if the conversation before it has more than `max_chars` characters."""
        super().__init__([Tool.from_schema(schema, _take_call) for schema in tools.schemas], has_customer=False)
        self.tool_list = tools
        self._max_chars = max_chars

    def opening_messages(self, ticket: Ticket) -> list[Message]:
        return list(ticket.meta["history"])

    def read_tickets(self, path: Path) -> list[Ticket]:
        tickets: list[Ticket] = []
        places: dict[str, str] = {}
        for place, row in read_jsonl(path):
            if "messages" not in row and "tools" in row:
                continue
            try:
                name = row["id"]
                tickets += self._tickets_of(row)
            except (LookupError, TypeError, AttributeError, ValueError):
                raise BadInput(f"{place}: not a line of `ballast tickets --from LOGS --tools FILE`") from None
            if places.setdefault(name, place) != place:
                raise BadInput(f"{place}: duplicate id {name!r}, first at {places[name]}")
        if not tickets:
            raise BadInput(f"{path}: holds no turn within ballast.domain.options.max_chars")
        return tickets

    def chats_of(self, tickets: list[Ticket]) -> list[Chat]:
        """Returns each of the tickets' conversations once, up to its last ticket, for fine-tuning."""
        last = {ticket.meta["conversation"]: ticket for ticket in tickets}
        return [read_messages({"messages": [*ticket.meta["history"], ticket.answer]}) for ticket in last.values()]

    def _tickets_of(self, row: Record) -> Iterator[Ticket]:
        """The tickets of a conversation share its messages, and all tickets share their policy and tools."""
        if row["split"] not in SPLITS:
            raise ValueError(row["split"])
        messages = row["messages"]
        chars = 0
        for place, message in enumerate(messages):
            if self._max_chars and chars > self._max_chars:
                return
            if message["role"] == "system":
                message["content"] = sys.intern(message["content"])
            if message["role"] == "assistant" and message.get("weight") != 0:
                yield Ticket.model_construct(
                    id=f"{row['id']}/{place + 1}",
                    kind="call" if message.get("tool_calls") else "message",
                    split=row["split"],
                    prompt=messages[place - 1]["content"] or "(empty)",
                    answer=message,
                    meta={"conversation": row["id"], "history": messages[:place], "tools": self._tools_for_verifier},
                    rubric=_NO_RUBRIC,
                )
            chars += len(message["content"]) + sum(len(str(call["function"])) for call in message.get("tool_calls", ()))

    @cached_property
    def _tools_for_verifier(self) -> list[Record]:
        return self.tool_list.listing()


def make_domain(settings: Settings) -> TurnDomain:
    """The target of the `logs` recipes. It takes the tools from the first line of the ticket file."""
    if not settings.tickets.file:
        raise BadInput("set ballast.tickets.file to a file that `ballast tickets --from LOGS --tools FILE` wrote")
    path = Path(settings.tickets.file).expanduser()
    place, header = next(read_jsonl(path), (str(path), {}))
    if "tools" not in header or "messages" in header:
        raise BadInput(f"{place}: make tickets of these logs first, with `ballast tickets --from LOGS --tools FILE`")
    if header.get("version") != VERSION:
        raise BadInput(f"{place}: this Ballast reads version {VERSION} of the file, not {header.get('version')!r}")
    try:
        return TurnDomain(ToolList.of(header), settings.domain.options.get("max_chars"))
    except ValueError as error:
        raise BadInput(f"{place}: {error}") from None


def write_turn_tickets(logs: Path, tools: ToolList, out: Path, split_by: str | None = None) -> Summary:
    """Writes the good conversations of `logs` as a ticket file for the `logs` recipes. It holds one at a time."""
    summary = Summary()
    try:
        domain = TurnDomain(tools)
    except ValueError as error:
        raise BadInput(f"--tools: {error}") from None
    kept = []
    with tempfile.TemporaryFile("w+", encoding="ascii") as spool:  # the splits are known only at the end
        for conversation, messages in select(logs, lambda logged: _turns(logged, domain, summary), split_by, summary):
            kept.append(conversation)
            spool.write(json.dumps(messages) + "\n")
        splits = assign_splits(conversation.split_key for conversation in kept)

        def lines() -> Iterator[str]:
            yield json.dumps({"version": VERSION, "tools": tools.listing()}) + "\n"
            for conversation, line in zip(kept, spool, strict=True):
                row = {"id": conversation.name, "split": splits[conversation.split_key], "messages": json.loads(line)}
                _count(row, summary)
                yield json.dumps(row) + "\n"

        spool.seek(0)
        write_whole(out, lines())
    return summary


def _count(row: Record, summary: Summary) -> None:
    for message in row["messages"]:
        if message["role"] == "assistant" and message.get("weight") != 0:
            summary.tickets += 1
            summary.kinds["call" if message.get("tool_calls") else "message"] += 1
            summary.splits[row["split"]] += 1


def _turns(logged: LoggedConversation, domain: TurnDomain, summary: Summary) -> list[Message]:
    """Returns a good conversation in OpenAI's format, with a weight of 0 on each turn that is no example."""
    if len(logged.messages) > MAX_MESSAGES:
        raise ValueError(f"it has more than the limit of {MAX_MESSAGES} messages")
    attempt, _ = attempt_of(logged.name, logged.messages, domain.tool_list)
    for guardrail in Rubric.model_validate({"guardrails": GUARDRAILS}).guardrails:
        if guardrail.tripped(attempt, {}):
            raise LeftOut(f"trips the guardrail {guardrail.name}")

    chat = _from_first_request(chat_of(logged.messages))
    messages: list[Message] = []
    reasons = []
    for place, message in enumerate(chat):
        if message.role == "assistant":
            results = results_after(chat, place)
            turn = assistant_message(message.said(), [call.as_call() for call in message.calls])
            reason = _why_no_example(message, results, domain)
            if reason:
                turn["weight"] = 0
                reasons.append(reason)
            messages.append(turn)
            for number, (call, result) in enumerate(zip(message.calls, results, strict=False)):
                messages.append(tool_message(call.name, result.content, number))
        elif message.role != "tool":
            messages.append({"role": message.role, "content": message.content})
    if len(reasons) == sum(message.role == "assistant" for message in chat):
        raise LeftOut("has no turn to learn from")
    summary.turns_left_out.update(reasons)
    return messages


def _from_first_request(chat: list[ChatMessage]) -> list[ChatMessage]:
    """Drops a greeting that comes before the customer has spoken, since most chat templates refuse one."""
    roles = [message.role for message in chat]
    if "user" not in roles:
        raise ValueError("there is no user message")
    first = roles.index("user")
    return [message for message in chat[:first] if message.role == "system"] + chat[first:]


def _why_no_example(turn: ChatMessage, results: list[ChatMessage], domain: TurnDomain) -> str | None:
    if not turn.learnt or turn.is_cut:
        return "cut off, or given a weight of 0"
    if not turn.calls and not turn.said():
        return "empty"
    if any(map(is_error, results)):
        return "its call was refused"
    is_lookup = not any(call.name in domain.tool_list.actions for call in turn.calls)
    if results and is_lookup and not any(result.content.strip() for result in results):
        return "its call changed nothing and returned nothing"  # such as `think`, which no policy has to make
    for call in turn.calls:
        if call.name not in domain.tools:
            return f"calls {call.name:.60}, which is not among the tools"
        try:
            domain.tools[call.name].validate(call.arguments)
        except ToolError:
            return "its arguments do not fit the tool's schema"
    return None


def _take_call(state: object, /, **arguments: object) -> str:
    return ""
