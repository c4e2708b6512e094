"""Episodes with a model behind an OpenAI-compatible API, which takes messages and not tokens."""

import json
import zlib
from contextlib import suppress

from ..errors import Outage
from ..files import parse_json
from ..sandbox import Domain, Ticket
from ..settings import EpisodeSettings
from ..verifiers import Attempt
from ..verifiers.attempt import Record
from ..verifiers.endpoint import Endpoint, EndpointError
from ..verifiers.thinking import THINK
from . import formats
from .conversation import Conversation
from .protocols import Message, ParsedCall, Turn
from .record import Episode
from .turns import TurnReader

_MALFORMED = "malformed tool call: its arguments must be a JSON object"


class ServedModel:
    """Asks for one turn at a time. What the server refuses of a request's options is left out from then on."""

    def __init__(self, endpoint: Endpoint, name: str, temperature: float) -> None:
        self._endpoint, self._options = endpoint, {"model": name, "temperature": temperature}
        self._refused: set[str] = set()
        self._limit_name = "max_tokens"

    async def complete(self, messages: list[Message], max_tokens: int, **options: object) -> Record:
        """The completion's first choice, with its `usage`. Raises Outage."""
        while True:
            request = {**self._options, **options, self._limit_name: max_tokens, "messages": messages}
            request = {key: value for key, value in request.items() if key not in self._refused}
            try:
                reply = json.loads(await self._endpoint.post(json.dumps(request).encode(), "/chat/completions"))
                return {
                    **reply["choices"][0],
                    "message": {**reply["choices"][0]["message"]},
                    "usage": reply.get("usage") or {},
                }
            except (ValueError, LookupError, TypeError):
                raise Outage("the served model sent no chat completion") from None
            except EndpointError as error:
                if not self._gives_way(str(error), request):
                    raise Outage(f"the served model failed: {error}") from None

    def _gives_way(self, complaint: str, request: Record) -> bool:
        if not any(f"answered {status}" in complaint for status in (400, 422)):
            return False
        if "max_completion_tokens" in complaint and "max_tokens" in request:
            self._limit_name = "max_completion_tokens"
            return True
        named = {each for each in ("temperature", "seed") if each in complaint and each in request}
        self._refused |= named
        return bool(named)


class ServedRunner(Conversation):
    """With `tools_in=template` the server lists the tools and parses the calls. Otherwise both are text."""

    def __init__(self, domain: Domain, model: ServedModel, settings: EpisodeSettings, max_tokens: int) -> None:
        super().__init__(domain, settings)
        self._model, self._max_tokens, self._thinks = model, max_tokens, False
        schemas = [tool.schema for tool in domain.tools.values()]
        self._tools = {"tools": schemas} if settings.tools_in == "template" and schemas else {}
        self._listing = formats.listing_of(schemas, settings.call_format, settings.tools_in)
        self._reader = TurnReader(settings.call_format, [tool.schema for tool in domain.defined_tools.values()])

    async def run(self, ticket: Ticket, seed: str) -> tuple[Episode, Attempt]:
        messages = self.domain.opening_messages(ticket)
        episode = Episode([], messages, conversation=list(messages))
        return await self.play(episode, ticket, lambda: self._take_turn(episode, zlib.crc32(seed.encode()) >> 1))

    async def _take_turn(self, episode: Episode, seed: int) -> Turn:
        thinks, settings = self._thinks, self.settings
        left = max(self._max_tokens - episode.counters["completion_tokens"], 1)
        room = min(settings.max_turn_tokens + settings.max_thinking_tokens * thinks, left)
        choice = await self._model.complete(self._history(episode), room, seed=seed + episode.turns, **self._tools)
        message, complete = choice["message"], choice.get("finish_reason") != "length"
        text, thought = str(message.get("content") or ""), message.get("reasoning_content") or message.get("reasoning")
        self._thinks |= bool(thought) or THINK in text or not (complete or text or message.get("tool_calls"))
        if self._thinks and not (thinks or complete):  # it was given no room to think
            return await self._take_turn(episode, seed)
        episode.counters.update(
            {name: choice["usage"].get(name) or 0 for name in ("prompt_tokens", "completion_tokens")}
        )
        episode.turns += 1
        split = self._reader.split(text)
        thought = str(thought or "\n".join(text[start:end] for start, end in split.thoughts)).strip()
        parsed = [_parsed(each) for each in message.get("tool_calls") or ()]
        written = [formats.write_call(each.as_call(), settings.call_format) for each in parsed]
        return Turn("\n".join(filter(None, [text, *written])), split.message, parsed or split.calls, complete, thought)

    def _history(self, episode: Episode) -> list[Message]:
        if self._tools:
            return [{key: value for key, value in each.items() if key in _SENT} for each in episode.conversation]
        system = [*(each["content"] for each in episode.messages if each["role"] == "system"), self._listing]
        first = [{"role": "system", "content": "\n\n".join(filter(None, system))}] * any(system)
        return first + [each for each in episode.messages if each["role"] != "system"]


_SENT = ("role", "content", "tool_calls", "tool_call_id", "reasoning_content")


def _parsed(call: Record) -> ParsedCall:
    name = ""
    with suppress(ValueError, LookupError, TypeError):
        name, arguments = str(call["function"]["name"]), call["function"].get("arguments") or {}
        if isinstance(arguments := parse_json(arguments) if isinstance(arguments, str) else arguments, dict):
            return ParsedCall(0, 0, name, arguments)
    return ParsedCall(0, 0, name, error=_MALFORMED)
