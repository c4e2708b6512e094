"""Messages to tokens with verl's continuous-token builder, and tokens to calls with verl's tool parsers."""

import bisect
import itertools
import json
import logging
import re
from functools import lru_cache
from typing import Any

from transformers import GenerationConfig
from verl.experimental.agent_loop import tool_parser
from verl.tools.schemas import OpenAIFunctionToolSchema
from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

from ..config import plain
from ..episodes import formats
from ..episodes.protocols import Message, ParsedCall, Turn
from ..episodes.runner import EpisodeRunner
from ..errors import BadInput
from ..loading import load_domain
from ..sandbox import Domain
from ..settings import EpisodeSettings, Settings

_TEMPLATE_MARKERS = ("<tool_response>", "</tool_response>", "<think>", "</think>")
_ZERO_WIDTH_SPACE = "\u200b"
_MALFORMED = "malformed tool call: it needs a name and well-formed arguments"


class ChatCodec:
    def __init__(
        self, tokenizer: Any, domain: Domain, settings: EpisodeSettings, template_kwargs: dict[str, Any] | None = None
    ) -> None:
        self.tokenizer, self._settings = tokenizer, settings
        self.stop_ids = _stop_ids(tokenizer)
        self._schemas = [tool.schema for tool in domain.tools.values()]
        self._template_tools = self._schemas if settings.tools_in == "template" else None
        self._listing = ""
        if settings.tools_in in ("system_prompt", "signatures"):
            as_signatures = settings.tools_in == "signatures"
            self._listing = formats.describe_tools(self._schemas, settings.call_format, as_signatures)
        self._parameters = {
            name: list(tool.schema["function"]["parameters"]["properties"])
            for name, tool in domain.defined_tools.items()
        }
        # ChatML needs the newline that follows a turn's stop token, which only the Qwen builder adds.
        family = "qwen" if tokenizer.eos_token == "<|im_end|>" else "default"
        self._builder = create_continuous_token_builder(
            tokenizer, model_family=family, chat_template_kwargs=template_kwargs
        )
        opening, self._closing = formats.TAGS[settings.call_format]
        start, end = re.escape(opening), re.escape(self._closing)
        self._block = re.compile(f"{start}(.*?)(?:({end})|(?={start})|\\Z)", re.DOTALL)
        added = [text for text in tokenizer.get_added_vocab() if re.fullmatch(r"[<\[].+[>\]]", text)]
        markers = {*added, *tokenizer.all_special_tokens, opening, self._closing, *_TEMPLATE_MARKERS}
        self._marker_start = re.compile("|".join(f"{re.escape(m[0])}(?={re.escape(m[1:])})" for m in sorted(markers)))
        self._piece = lru_cache(maxsize=None)(lambda token_id: tokenizer.decode([token_id]))
        self._encode_cached = lru_cache(maxsize=8192)(self._encode_observations)
        if settings.call_format != "compact":
            self._parser = tool_parser.ToolParser.get_tool_parser(settings.call_format, tokenizer)
            # Only the XML parser reads schemas, and verl's schema type holds less than JSON Schema does.
            self._parser_schemas = [OpenAIFunctionToolSchema.model_validate(_flat(schema)) for schema in self._schemas]
            tool_parser.logger.setLevel(logging.CRITICAL)  # it logs every malformed call; episodes count them
        self._require_tools_in_prompt()

    def system_prompt(self, policy: str) -> str:
        """The system message that the model is given: the policy, then the tools if `tools_in` puts them there."""
        return "\n\n".join(filter(None, [policy, self._listing]))

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        messages = [message if message["role"] == "system" else self._as_text(message) for message in messages]
        if self._listing:
            system = self.system_prompt("\n\n".join(m["content"] for m in messages if m["role"] == "system"))
            messages = [{"role": "system", "content": system}, *(m for m in messages if m["role"] != "system")]
        return self._builder.build_initial_tokens(messages, tools=self._template_tools)

    def encode_observations(self, last_token: int, messages: list[Message]) -> list[int]:
        return self._encode_cached(last_token, json.dumps(messages))

    def encode_turn(self, text: str) -> list[int]:
        """The tokens that a policy would have sampled to say this."""
        return [*self.tokenizer.encode(text, add_special_tokens=False), self.stop_ids[0]]

    async def decode_turn(self, token_ids: list[int]) -> Turn:
        complete = token_ids[-1] in self.stop_ids
        body = token_ids[:-1] if complete else token_ids
        raw = self.tokenizer.decode(body)
        # Decoding token by token gives each one's place in the text without ever encoding it again.
        pieces = [self._piece(token_id) for token_id in body]
        text, ends = "".join(pieces), list(itertools.accumulate(map(len, pieces)))
        calls: list[ParsedCall] = []
        for block in self._block.finditer(text, _end_of_reasoning(text)):
            first, last = bisect.bisect_right(ends, block.start()), bisect.bisect_left(ends, block.end()) + 1
            start = min(max(first, calls[-1].end if calls else 0), last)  # one token can hold both "><"
            if block[2] is None:
                calls.append(ParsedCall(start, last, error=f"malformed tool call: {self._closing} is missing"))
            else:
                calls.append(await self._read_call(body[first:last], start, last))
        return Turn(raw, self._block.sub("", raw[_end_of_reasoning(raw) :]).strip(), calls, complete)

    async def _read_call(self, token_ids: list[int], start: int, end: int) -> ParsedCall:
        if self._settings.call_format == "compact":
            name, arguments = formats.read_compact(self.tokenizer.decode(token_ids[1:-1]), self._parameters)
        else:
            _, found = await self._parser.extract_tool_calls(token_ids, self._parser_schemas)
            name, arguments = (found[0].name, json.loads(found[0].arguments)) if len(found) == 1 else ("", {})
        if not name or not isinstance(arguments, dict):
            return ParsedCall(start, end, name, error=_MALFORMED)
        return ParsedCall(start, end, name, arguments)

    def _encode_observations(self, last_token: int, messages_json: str) -> list[int]:
        messages = [self._as_text(message) for message in json.loads(messages_json)]
        return self._builder.merge_context_tokens([], messages, [last_token], tools=self._template_tools).token_ids[1:]

    def _as_text(self, message: Message) -> Message:
        """Break every marker, so that text from a customer or a tool cannot become a control token."""
        broken = f"\\g<0>{_ZERO_WIDTH_SPACE}"
        return {key: self._marker_start.sub(broken, _encodable(value)) for key, value in message.items()}

    def _require_tools_in_prompt(self) -> None:
        if self._template_tools:
            prompt = self.tokenizer.decode(self.encode_prompt([{"role": "user", "content": "Hello."}]))
            if self._template_tools[0]["function"]["name"] not in prompt:
                raise BadInput("this model's chat template drops tools: set ballast.episode.tools_in=system_prompt")


def build_runner(config: Any, settings: Settings, tokenizer: Any) -> tuple[EpisodeRunner, ChatCodec]:
    domain = load_domain(settings, live=True)
    codec = ChatCodec(tokenizer, domain, settings.episode, plain(config.data.apply_chat_template_kwargs))
    return EpisodeRunner(domain, codec, settings.episode, config.data.max_response_length), codec


def _stop_ids(tokenizer: Any) -> list[int]:
    """vLLM also stops at those of the model's generation config, so a turn that ends in one is complete."""
    try:
        listed = GenerationConfig.from_pretrained(tokenizer.name_or_path).eos_token_id
    except (OSError, ValueError):
        listed = None
    others = listed if isinstance(listed, list) else [listed]
    return [each for each in dict.fromkeys([tokenizer.eos_token_id, *others]) if each is not None]


def _end_of_reasoning(text: str) -> int:
    """A call that the model only thinks about is not made."""
    closed = text.rfind("</think>")
    if closed >= 0:
        return closed + len("</think>")
    return len(text) if text.lstrip().startswith("<think>") else 0


def _encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, which tokenizers refuse."""
    return text.encode("utf-8", "replace").decode("utf-8")


def _flat(schema: dict[str, Any]) -> dict[str, Any]:
    def plain_type(parameter: dict[str, Any]) -> str:
        return next((each["type"] for each in (parameter, *parameter.get("anyOf", ())) if "type" in each), "object")

    function = schema["function"]
    properties = {name: {"type": plain_type(each)} for name, each in function["parameters"]["properties"].items()}
    parameters = {"type": "object", "properties": properties, "required": function["parameters"]["required"]}
    return {"type": "function", "function": {**function, "parameters": parameters}}
