"""The course of an episode, whatever makes the policy's turns: calls run, the customer answers, and it ends."""

from collections.abc import Awaitable, Callable

from verl_plugins.episodes.episode import TOO_MANY_CALLS, Episode, Message, ParsedCall, Turn, tool_message
from verl_plugins.errors import Outage
from verl_plugins.sandbox import Domain, Sandbox, Ticket
from verl_plugins.settings import NO_SAVINGS, EpisodeSettings, RolloutSettings
from verl_plugins.verifiers import BESIDE_CALL, Attempt
from verl_plugins.verifiers.guardrails import Guardrail, UnlistedWrite, WriteBefore, WriteOutside
from verl_plugins.verifiers.talk import has_write_before_any_yes

TakeTurn = Callable[[], Awaitable[Turn | None]]  # None: the context has no room for a turn

_IRREVOCABLE = (WriteBefore, WriteOutside, UnlistedWrite)  # they read the log, and no later call undoes them


class Conversation:
    """Plays turns against a ticket's sandbox. A subclass gets the turns from its kind of model."""

    def __init__(self, domain: Domain, settings: EpisodeSettings) -> None:
        self.domain = domain
        self.settings = settings
        self.watch: Callable[[Turn | Message], None] = lambda _: None  # sees each turn and observation as it comes

    async def play(
        self,
        episode: Episode,
        ticket: Ticket,
        take_turn: TakeTurn,
        stage: int | None = None,
        early_stops: RolloutSettings | None = None,
    ) -> tuple[Episode, Attempt]:
        """Plays the episode to its end, which may be an outage.

        With a `stage`, it ends as soon as that stage's checks pass or its turns are used up.
        """
        sandbox = Sandbox(self.domain, ticket, self.settings.tool_timeout_s)
        early_stops = early_stops or NO_SAVINGS
        try:
            async with sandbox:
                episode.ending = await self._play(episode, sandbox, ticket, take_turn, stage, early_stops)
        except Outage as outage:
            episode.ending = "outage"
            episode.outage = str(outage)
        return episode, sandbox.attempt(stage, episode.messages)

    def _observe(self, episode: Episode, observations: list[Message]) -> bool:
        """Shows the model what its turn led to. Returns False if there is no room for another turn."""
        return True

    async def _play(
        self,
        episode: Episode,
        sandbox: Sandbox,
        ticket: Ticket,
        take_turn: TakeTurn,
        stage: int | None,
        early_stops: RolloutSettings,
    ) -> str:
        """Returns the ending."""
        max_turns = self.settings.max_turns
        stage_checks = None
        if stage is not None and stage < len(ticket.rubric.stages) - 1:
            max_turns = min(max_turns, ticket.rubric.stages[stage].max_turns or max_turns)
            stage_checks = ticket.rubric.checks_up_to(stage)

        while True:
            turn = await take_turn()
            if turn is None:
                return "token_limit"
            self._record(episode, turn)
            if not turn.complete:
                return "token_limit"

            calls_before = len(sandbox.log)
            observations = await self._act(episode, sandbox, turn)
            for observation in observations:
                self._record(episode, observation)
            wrote = any(call.wrote for call in sandbox.log[calls_before:])

            if sandbox.ended:
                return "closed"
            if early_stops.end_doomed and wrote and is_capped_at_zero(sandbox, self.domain.guardrails_of(ticket)):
                return "doomed"
            if stage_checks is not None:
                attempt = sandbox.attempt()
                if all(check.passes(attempt) for check in stage_checks):
                    return "stage_passed"
            max_wasted = early_stops.max_wasted_calls
            if max_wasted and wasted_calls(sandbox) + episode.malformed_calls >= max_wasted:
                return "stuck"
            if episode.turns >= max_turns:
                return "turn_limit"
            if not self._observe(episode, observations):
                return "token_limit"

    def _record(self, episode: Episode, entry: Turn | Message) -> None:
        episode.history.append(entry)
        self.watch(entry)

    async def _act(self, episode: Episode, sandbox: Sandbox, turn: Turn) -> list[Message]:
        """Returns the results of the turn's calls, or the customer's reply if it made none."""
        if not turn.calls:
            reply = await sandbox.message_customer(turn.message)
            return [{"role": "user", "content": self._truncate(episode, reply.result)}]
        if turn.message:
            await sandbox.tell_customer(turn.message)
        observations = []
        for place, call in enumerate(turn.calls):
            result = await self._execute(episode, sandbox, call, place)
            text = self._truncate(episode, self.domain.wording.render_result(result))
            observation = tool_message(call.as_call().name, text, place)
            if "id" in call.served:
                observation["tool_call_id"] = call.served["id"]
            observations.append(observation)
        return observations

    async def _execute(self, episode: Episode, sandbox: Sandbox, call: ParsedCall, place: int) -> object:
        if place >= self.settings.max_calls_per_turn:
            episode.counters["bad_calls"] += 1
            return {"error": f"{TOO_MANY_CALLS} {self.settings.max_calls_per_turn} calls in one turn"}
        if call.error:
            episode.counters["bad_calls"] += 1
            episode.malformed_calls += 1
            return {"error": call.error}
        if call.name not in self.domain.tools:
            episode.counters["bad_calls"] += 1
            episode.unknown_tools.append(call.name[:80])
        logged = await sandbox.call(call.name, call.arguments)
        return logged.result

    def _truncate(self, episode: Episode, text: str) -> str:
        excess = len(text) - self.settings.max_result_chars
        if excess <= 0:
            return text
        episode.counters["truncated_results"] += 1
        return f"{text[:-excess]} [{excess} more characters cut]"


def is_capped_at_zero(sandbox: Sandbox, guardrails: list[Guardrail]) -> bool:
    """Returns whether a guardrail has capped the reward at 0, however the episode goes on."""
    attempt = sandbox.attempt()
    for guardrail in guardrails:
        if not isinstance(guardrail, _IRREVOCABLE) or guardrail.cap > 0:
            continue
        if guardrail.reads_talk:
            # What a yes covers may depend on later calls, or on a model that reads the whole episode.
            if has_write_before_any_yes(attempt.log):
                return True
        elif guardrail.tripped(attempt, {}):
            return True
    return False


def wasted_calls(sandbox: Sandbox) -> int:
    """Counts the calls that failed, and those that wrote nothing and repeat an earlier call and its result."""
    wasted = 0
    seen = []
    for call in sandbox.log:
        if call.ok and call.arguments.get(BESIDE_CALL):
            continue
        exchange = (call.name, call.arguments, call.result)
        if not call.ok or (not call.wrote and exchange in seen):
            wasted += 1
        seen.append(exchange)
    return wasted
