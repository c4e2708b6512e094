"""Plays one episode."""

import asyncio
from collections.abc import Callable

from ..errors import Outage
from ..sandbox import Domain, Sandbox, Ticket
from ..settings import EpisodeSettings, RolloutSettings
from ..verifiers import Attempt
from .early_end import is_doomed, wasted_calls
from .protocols import EpisodeTokenizer, Generate, Message, ParsedCall, Turn
from .record import Episode


class EpisodeRunner:
    def __init__(
        self, domain: Domain, codec: EpisodeTokenizer, settings: EpisodeSettings, max_response_tokens: int
    ) -> None:
        self.domain, self.codec, self.settings = domain, codec, settings
        self.max_response_tokens = max_response_tokens
        self.watch: Callable[[Turn | Message], None] = lambda _: None  # sees each turn and observation as it comes

    async def run(
        self, ticket: Ticket, generate: Generate, stage: int | None = None, thrift: RolloutSettings | None = None
    ) -> tuple[Episode, Attempt]:
        """With a `stage`, the episode ends as soon as that stage's checks pass or its turns are used up."""
        messages = self.domain.opening_messages(ticket)
        episode = Episode(self.codec.encode_prompt(messages), messages)
        sandbox = Sandbox(self.domain, ticket, self.settings.tool_timeout_s)
        try:
            async with sandbox:
                episode.ending = await self._play(
                    episode, sandbox, ticket, generate, stage, thrift or RolloutSettings()
                )
        except Outage as outage:
            episode.ending, episode.outage = "outage", str(outage)
        return episode, sandbox.attempt(stage, episode.messages)

    async def _play(
        self,
        episode: Episode,
        sandbox: Sandbox,
        ticket: Ticket,
        generate: Generate,
        stage: int | None,
        savings: RolloutSettings,
    ) -> str:
        max_turns = self.settings.max_turns
        goal = None
        if stage is not None and stage < len(ticket.rubric.stages) - 1:
            max_turns = min(max_turns, ticket.rubric.stages[stage].max_turns or max_turns)
            goal = ticket.rubric.checks_up_to(stage)
        while True:
            turn = await self._take_turn(episode, generate)
            self.watch(turn)
            if not turn.complete:
                return "token_limit"
            logged = len(sandbox.log)
            observations = await self._act(episode, sandbox, turn)
            episode.messages += observations
            for observation in observations:
                self.watch(observation)
            if sandbox.ended:
                return "closed"
            if savings.end_doomed and any(call.wrote for call in sandbox.log[logged:]) and is_doomed(sandbox, ticket):
                return "doomed"
            if goal is not None:
                attempt = sandbox.attempt()
                if all(check.passes(attempt) for check in goal):
                    return "stage_passed"
            if savings.max_wasted_calls and wasted_calls(sandbox) + episode.refused_calls >= savings.max_wasted_calls:
                return "stuck"
            if episode.turns >= max_turns:
                return "turn_limit"
            observed = self.codec.encode_observations(episode.response_ids[-1], observations)
            if len(episode.response_ids) + len(observed) >= self.max_response_tokens:
                return "token_limit"
            episode.add_observed(observed)

    async def _take_turn(self, episode: Episode, generate: Generate) -> Turn:
        room = min(self.settings.max_turn_tokens, self.max_response_tokens - len(episode.response_ids))
        try:
            async with asyncio.timeout(self.settings.generation_timeout_s):
                token_ids, log_probs = await generate(episode.prompt_ids + episode.response_ids, room)
        except TimeoutError:
            raise Outage(f"the rollout engine gave no answer in {self.settings.generation_timeout_s:g} s") from None
        except Exception as error:
            raise Outage(f"the rollout engine raised {type(error).__name__}: {error}") from error
        if not token_ids:
            raise Outage("the rollout engine returned no tokens")
        turn = await self.codec.decode_turn(token_ids)
        episode.add_generated(token_ids, log_probs, [(call.start, call.end) for call in turn.calls])
        episode.messages.append({"role": "assistant", "content": turn.raw})
        return turn

    async def _act(self, episode: Episode, sandbox: Sandbox, turn: Turn) -> list[Message]:
        if not turn.calls:
            reply = await sandbox.message_customer(turn.message)
            return [{"role": "user", "content": self._bounded(episode, reply.result)}]
        if turn.message:
            await sandbox.tell_customer(turn.message)
        observations = []
        for position, call in enumerate(turn.calls):
            text = self.domain.wording.render_result(await self._execute(episode, sandbox, call, position))
            observations.append({"role": "tool", "name": call.name, "content": self._bounded(episode, text)})
        return observations

    async def _execute(self, episode: Episode, sandbox: Sandbox, call: ParsedCall, position: int) -> object:
        if position >= self.settings.max_calls_per_turn:
            episode.counters["bad_calls"] += 1
            return {"error": f"not run: at most {self.settings.max_calls_per_turn} calls in one turn"}
        if call.error:
            episode.refused_calls += 1
            episode.counters["bad_calls"] += 1
            return {"error": call.error}
        if call.name not in self.domain.tools:
            episode.counters["bad_calls"] += 1
            episode.unknown_tools.append(call.name[:80])
        return (await sandbox.call(call.name, call.arguments)).result

    def _bounded(self, episode: Episode, text: str) -> str:
        excess = len(text) - self.settings.max_result_chars
        if excess <= 0:
            return text
        episode.counters["truncated_results"] += 1
        return f"{text[:-excess]} [{excess} more characters cut]"
