"""Messages to tokens with verl's continuous-token builder, and tokens back to a message and calls."""

import bisect
import dataclasses
import json
import re
from functools import cache, lru_cache

from omegaconf import DictConfig
from transformers import GenerationConfig, PreTrainedTokenizerBase
from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

from ...config import plain
from ...episodes import formats
from ...episodes.protocols import Message, ParsedCall, Turn
from ...episodes.runner import EpisodeRunner
from ...episodes.turns import TurnReader
from ...errors import BadInput
from ...loading import load_domain
from ...sandbox import Domain
from ...settings import EpisodeSettings, Settings
from ...verifiers.thinking import END_THINK, THINK, marked_if_unfinished, opens_thinking

_TEMPLATE_MARKERS = ("<tool_response>", "</tool_response>", THINK, END_THINK)
_ZERO_WIDTH_SPACE = "\u200b"


class ChatTokenizer:
    """Translates between an episode's messages and one model's tokens."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        domain: Domain,
        settings: EpisodeSettings,
        template_kwargs: dict[str, object] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = _stop_ids(tokenizer)
        self._schemas = [tool.schema for tool in domain.tools.values()]
        self._template_tools = self._schemas if settings.tools_in == "template" else None
        self._listing = ""
        if settings.tools_in in ("system_prompt", "signatures"):
            as_signatures = settings.tools_in == "signatures"
            self._listing = formats.describe_tools(self._schemas, settings.call_format, as_signatures)
        self._reader = TurnReader(settings.call_format, [tool.schema for tool in domain.defined_tools.values()])
        # ChatML needs the newline that follows a turn's stop token, which only the Qwen builder adds.
        family = "qwen" if tokenizer.eos_token == "<|im_end|>" else "default"
        self._builder = create_continuous_token_builder(
            tokenizer, model_family=family, chat_template_kwargs=template_kwargs
        )
        added = [text for text in tokenizer.get_added_vocab() if re.fullmatch(r"[<\[].+[>\]]", text)]
        markers = {*added, *tokenizer.all_special_tokens, *formats.tags_of(settings.call_format), *_TEMPLATE_MARKERS}
        self._marker_start = re.compile("|".join(f"{re.escape(m[0])}(?={re.escape(m[1:])})" for m in sorted(markers)))
        self._encode_cached = lru_cache(maxsize=8192)(self._encode_observations)
        prompt = tokenizer.decode(self.encode_prompt([{"role": "user", "content": "Hello."}]))
        if self._template_tools and self._template_tools[0]["function"]["name"] not in prompt:
            raise BadInput("this model's chat template drops tools: set ballast.episode.tools_in=system_prompt")
        self.opens_thinking = opens_thinking(prompt)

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
        message, calls = self._reader.read(raw, self.opens_thinking)
        placed = self._in_tokens(calls, body, len(raw))
        return Turn(marked_if_unfinished(raw) if self.opens_thinking else raw, message, placed, complete)

    def _in_tokens(self, calls: list[ParsedCall], token_ids: list[int], characters: int) -> list[ParsedCall]:
        """Moves each call's place from characters to tokens by decoding, since encoding again may give others."""

        @cache
        def length(count: int) -> int:
            return len(self.tokenizer.decode(token_ids[:count]).rstrip("\ufffd"))  # less half a character

        placed, counts, end = [], range(len(token_ids)), 0
        for call in calls:
            # One token can hold both "><", and belongs to the earlier call.
            start = max(end, bisect.bisect_right(counts, call.start, end, key=length) - 1) if call.start else 0
            end = bisect.bisect_left(counts, call.end, start, key=length) if call.end < characters else len(token_ids)
            placed.append(dataclasses.replace(call, start=start, end=end))
        return placed

    def _encode_observations(self, last_token: int, messages_json: str) -> list[int]:
        messages = [self._as_text(message) for message in json.loads(messages_json)]
        return self._builder.merge_context_tokens([], messages, [last_token], tools=self._template_tools).token_ids[1:]

    def _as_text(self, message: Message) -> Message:
        """Break every marker, so that text from a customer or a tool cannot become a control token."""
        broken = f"\\g<0>{_ZERO_WIDTH_SPACE}"
        return {key: self._marker_start.sub(broken, _encodable(value)) for key, value in message.items()}


def build_runner(
    config: DictConfig, settings: Settings, tokenizer: PreTrainedTokenizerBase
) -> tuple[EpisodeRunner, ChatTokenizer]:
    domain = load_domain(settings, live=True)
    chat_tokenizer = ChatTokenizer(tokenizer, domain, settings.episode, plain(config.data.apply_chat_template_kwargs))
    return EpisodeRunner(domain, chat_tokenizer, settings.episode, config.data.max_response_length), chat_tokenizer


def _stop_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """vLLM also stops at those of the model's generation config, so a turn that ends in one is complete."""
    try:
        listed = GenerationConfig.from_pretrained(tokenizer.name_or_path).eos_token_id
    except (OSError, ValueError):
        listed = None
    others = listed if isinstance(listed, list) else [listed]
    return [each for each in dict.fromkeys([tokenizer.eos_token_id, *others]) if each is not None]


def _encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, which tokenizers refuse."""
    return text.encode("utf-8", "replace").decode("utf-8")
