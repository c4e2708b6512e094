"""A JSON-over-HTTP endpoint, with a deadline, bounded retries and a limit on requests in flight."""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import cache
from ssl import SSLContext
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakKeyDictionary

import httpx2
import openai

from .thinking import END_THINK, without_thinking

MAX_REPLY_BYTES = 4_000_000
MAX_REASON_CHARS = 300
_SHORTEST_KEY = 8
logger = logging.getLogger(__name__)


class EndpointError(Exception):
    """Its message holds no key or URL query, so it is safe to log."""


class _TemperatureRefused(EndpointError):
    pass


class Endpoint:
    """A server that scores or chats, asked through OpenAI's SDK.

    `api_key_env` names the environment variable that holds the key; the key itself is never in a config.
    """

    def __init__(
        self, url: str, api_key_env: str | None = None, timeout_s: float = 30.0, retries: int = 3, concurrency: int = 16
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.password:
            raise ValueError("url must be http(s)://host/..., without a user or password: put a key in api_key_env")
        if api_key_env and not os.environ.get(api_key_env, "").strip():
            # Not echoed: someone may have put the key itself here.
            raise ValueError("the environment variable that api_key_env names is not set")
        if timeout_s <= 0 or retries < 0 or concurrency < 1:
            raise ValueError("timeout_s and concurrency must be positive, and retries 0 or more")
        self._parts, self._name, self._api_key_env = parts, parts.netloc, api_key_env
        self._base = parts._replace(query="", fragment="").geturl()
        self._timeout_s, self._retries, self._concurrency = timeout_s, int(retries), concurrency
        self._slots: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()
        self._fixed_temperature: set[str] = set()  # models that refused ours

    async def post(self, body: bytes, path: str = "") -> bytes:
        async with self._client() as client:
            url = self._base.rstrip("/") + path if path else self._base
            return (await client.post(url, content=body, cast_to=httpx2.Response)).content

    async def chat(self, model: str, messages: list[dict[str, str]], **options: object) -> str:
        """An OpenAI-compatible completion, without its thinking; the url is the base that ends in /v1.

        A model that refuses `temperature`, as reasoning models do, is asked without it from then on.
        """
        if "temperature" in options and model not in self._fixed_temperature:
            try:
                return await self._complete(model, messages, options)
            except _TemperatureRefused as refusal:
                if model not in self._fixed_temperature:
                    logger.warning("%s; %s is now asked without a temperature", refusal, model)
                self._fixed_temperature.add(model)
        return await self._complete(model, messages, {k: v for k, v in options.items() if k != "temperature"})

    async def _complete(self, model: str, messages: list[dict[str, str]], options: Mapping[str, object]) -> str:
        # JSON can spell half a surrogate pair, which the SDK cannot encode.
        encodable = json.loads(json.dumps(messages, ensure_ascii=False).encode("utf-8", "replace"))
        retries = self._retries
        async with self._client() as client:
            while retries >= 0:
                completions = client.with_options(max_retries=retries).chat.completions
                reply = await completions.with_raw_response.create(model=model, messages=encodable, extra_body=options)
                content, finish_reason = _first_choice(reply)
                # Where the server's template opened the thinking, only the finish reason shows that it never closed.
                is_limited = "max_tokens" in options or "max_completion_tokens" in options
                is_cut = finish_reason == "length" and END_THINK not in content and not is_limited
                if content and not is_cut and (answer := without_thinking(content)):
                    return answer
                if content:
                    raise EndpointError(f"{self._name} sent a reply that ends before its answer")
                retries -= reply.retries_taken + 1
        raise EndpointError(f"{self._name} sent no chat completion{' within its token limit' * is_cut}")

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[openai.AsyncOpenAI]:
        key = os.environ[self._api_key_env].strip() if self._api_key_env else ""
        # The slot is held while waiting to retry, so a 429 slows every caller.
        async with (
            self._slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self._concurrency)),
            _Connection(key, self._parts.query, self._timeout_s) as connection,
        ):
            try:
                yield openai.AsyncOpenAI(
                    base_url=self._base, api_key="unused", max_retries=self._retries, http_client=connection
                )
            except openai.APIStatusError as error:
                reason = self._reason(error.body, key)
                is_temperature = error.status_code in (400, 422) and "temperature" in reason.lower()
                message = f"{self._name} answered {error.status_code}{': ' * bool(reason)}{reason}"
                raise (_TemperatureRefused if is_temperature else EndpointError)(message) from None
            except openai.APITimeoutError:
                raise EndpointError(f"{self._name}: TimeoutError after {self._timeout_s:g} s") from None
            except openai.APIConnectionError as error:
                raise EndpointError(f"{self._name}: {type(error.__cause__ or error).__name__}") from None
            except openai.OpenAIError as error:
                raise EndpointError(f"{self._name} {self._reason(str(error), key)}") from None

    def _reason(self, body: object, key: str) -> str:
        """The server's own words in one line, less anything of ours that may be a key."""
        if isinstance(body, dict):
            body = body.get("message") or body.get("detail") or body
        reason = str(body or "")
        in_url = [*self._parts.path.split("/"), *(pair.partition("=")[2] for pair in self._parts.query.split("&"))]
        secrets = [key, self._parts.query, *(each for each in in_url if len(each) >= _SHORTEST_KEY)]
        for secret in filter(None, [*secrets, *map(unquote, secrets)]):
            reason = reason.replace(secret, "***")
        return "".join(filter(str.isprintable, " ".join(reason.split())))[:MAX_REASON_CHARS]


class _Connection(httpx2.AsyncClient):
    """Sends the SDK's requests with our headers alone, and limits each reply's size and whole time.

    The SDK fills its own headers from OPENAI_* variables, which are not meant for another server.
    """

    def __init__(self, key: str, query: str, timeout_s: float) -> None:
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
        super().__init__(headers=headers, verify=_tls(), timeout=None)
        self._own_query, self._deadline_s = query.encode() or None, timeout_s

    async def send(self, request: httpx2.Request, **_: object) -> httpx2.Response:
        own = self.build_request("POST", request.url.copy_with(query=self._own_query), content=await request.aread())
        body = bytearray()
        try:
            async with asyncio.timeout(self._deadline_s), aclosing(await super().send(own, stream=True)) as response:
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise openai.OpenAIError(f"sent more than the limit of {MAX_REPLY_BYTES:,} bytes")
        except TimeoutError:
            raise httpx2.ReadTimeout("no answer in time", request=request) from None
        headers = httpx2.Headers(response.headers)
        headers.pop("Content-Encoding", None)  # the body is decoded by now
        return httpx2.Response(response.status_code, headers=headers, content=bytes(body), request=request)


def _first_choice(reply: Any) -> tuple[str, str | None]:
    """The SDK does not check that a reply is a completion."""
    try:
        choice = reply.parse().choices[0]
        return (choice.message.content or "").strip(), choice.finish_reason
    except (ValueError, LookupError, TypeError, AttributeError):
        return "", None


@cache
def _tls() -> SSLContext:
    return httpx2.create_ssl_context()  # slow enough to make once
