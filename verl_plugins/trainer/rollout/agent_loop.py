"""Ballast's episodes as a verl agent loop."""

import json
import time
from collections.abc import Mapping
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

from transformers import PreTrainedTokenizerBase
from verl.experimental.agent_loop.agent_loop import (
    AgentLoopBase,
    AgentLoopMetrics,
    AgentLoopOutput,
    DictConfigWrap,
    register,
)
from verl.workers.rollout.llm_server import LLMServerClient

from verl_plugins.episodes import Episode, SharedTurns
from verl_plugins.errors import Outage
from verl_plugins.reward import ROW_MARKS, attempt_to_json
from verl_plugins.sandbox import Ticket
from verl_plugins.settings import NO_SAVINGS
from verl_plugins.trainer.rollout import AGENT_NAME, DRAW_COLUMN, EPISODE_FIELD, REPLAY_COLUMN, STAGE_COLUMN, WHOLE_TASK
from verl_plugins.trainer.rollout.requests import TurnSource
from verl_plugins.trainer.rollout.setup import WorkerSetup
from verl_plugins.verifiers import MESSAGE_CALL, Attempt, GuardedVerifier, Verdict

_setups: dict[int, WorkerSetup] = {}  # by the id of the worker's config
_groups: WeakValueDictionary[str, SharedTurns] = WeakValueDictionary()  # each lasts as long as its episodes


@register(AGENT_NAME)
class EpisodeLoop(AgentLoopBase):
    """Plays a ticket in its sandbox, and scores it there."""

    def __init__(
        self,
        trainer_config: DictConfigWrap,
        server_manager: LLMServerClient,
        tokenizer: PreTrainedTokenizerBase,
        **_: object,
    ) -> None:
        # The base class only adds a token builder, which the worker's setup has already.
        self.config = trainer_config.config
        self.server_manager = server_manager
        self.tokenizer = tokenizer
        if id(self.config) not in _setups:
            _setups[id(self.config)] = WorkerSetup(self.config, tokenizer)
        self._setup = _setups[id(self.config)]

    async def run(self, sampling_params: dict[str, object], **row: Any) -> AgentLoopOutput | list[AgentLoopOutput]:
        """Returns a list only where the chat template drops earlier thinking, which makes several sequences."""
        started = time.perf_counter()
        ticket = Ticket.model_validate_json(row["reward_model"]["ground_truth"])
        stage = int(row.get(STAGE_COLUMN, WHOLE_TASK))
        savings = NO_SAVINGS if _is_shadow(row) else self._setup.savings
        turns = self._turn_source(sampling_params, row, ticket.id, savings.share_turns)
        episode, attempt = await self._setup.runner.run(
            ticket, turns.generate, None if stage == WHOLE_TASK else stage, savings
        )
        verdict = await self._judge(episode, attempt, self._verifier_of(row))
        if not episode.response_ids:
            episode.add_observed(self._setup.chat.stop_ids[:1])  # verl needs a token to hang the reward on

        outputs = _outputs(episode, attempt, verdict, turns)
        for output in outputs:
            output.metrics.generate_sequences = time.perf_counter() - started
            if not sampling_params.get("logprobs"):
                output.response_logprobs = None
        return outputs if len(outputs) > 1 else outputs[0]

    def _turn_source(self, params: Mapping[str, object], row: Mapping[str, Any], task: str, share: bool) -> TurnSource:
        settings = self._setup.settings
        stop_ids = self._setup.chat.stop_ids
        group = str(row["uid"])
        seed = None
        if settings.episode.seeded or settings.deterministic:
            seed = str((settings.seed, task, row.get("global_steps"), row.get("session_id"), row.get(DRAW_COLUMN)))
        siblings = None
        if share:
            count_active = getattr(self.server_manager, "count_episodes", lambda _: None)
            siblings = _groups.setdefault(group, SharedTurns(stop_ids, count_active))
        # One id for a group's every turn keeps them on the server that has their prefix. With full_determinism
        # verl hands it on to vLLM, where it must be unique.
        request_id = uuid4().hex if self.config.actor_rollout_ref.rollout.full_determinism else group
        params = {**params, "stop_token_ids": stop_ids}
        turns = TurnSource(self.server_manager, request_id, params, seed, siblings, self.config.data.max_prompt_length)
        stored_success = json.loads(row.get(REPLAY_COLUMN, "null"))
        if stored_success and not row.get("session_id"):
            turns.replay(stored_success, version=row["global_steps"] - 1)
        return turns

    def _verifier_of(self, row: dict[str, Any]) -> GuardedVerifier | None:
        return self._setup.shadow_verifier if _is_shadow(row) else self._setup.verifier

    async def _judge(self, episode: Episode, attempt: Attempt, verifier: GuardedVerifier | None) -> Verdict | None:
        """Returns None if verl's reward workers are to score the episode."""
        if episode.outage:
            verdict = Verdict.unscorable(episode.outage)
        elif verifier:
            verdict = await verifier.verify(attempt)
        else:
            return None
        self._refuse_unscorable(verdict)
        return verdict

    def _refuse_unscorable(self, verdict: Verdict) -> None:
        if verdict.reward is None and not self._setup.settings.enable:
            raise Outage(verdict.error)  # verl's own trainer would take it for a reward of 0


def _is_shadow(row: dict[str, Any]) -> bool:
    return bool(row["extra_info"].get(ROW_MARKS, {}).get("shadow"))


def _outputs(episode: Episode, attempt: Attempt, verdict: Verdict | None, turns: TurnSource) -> list[AgentLoopOutput]:
    """Makes verl's output for each of the episode's sequences."""
    fields: dict[str, object] = {
        "min_global_steps": min(turns.versions, default=0),
        "max_global_steps": max(turns.versions, default=0),
    }
    score = None
    if verdict:
        columns = verdict.columns()
        score = columns["score"]
        fields["reward_extra_info"] = columns
    else:
        fields["attempt"] = attempt_to_json(attempt)

    sequences = [*episode.earlier, episode]
    lengths = [len(sequence.prompt_ids) + len(sequence.response_ids) for sequence in sequences]
    outputs = []
    for sequence, sampled in zip(sequences, turns.sampled_by_sequence(lengths), strict=True):
        offset = len(sequence.prompt_ids)
        row = {
            "calls": [(span.start, span.end) for span in sequence.spans if span.kind == "call"],
            "sampled": [(start - offset, end - offset) for start, end in sampled],
        }
        record: dict[str, object] = {"row": row}
        if sequence is sequences[-1]:
            record["rollout"] = _rollout_fields(episode, attempt, turns)
        output = AgentLoopOutput(
            prompt_ids=sequence.prompt_ids,
            response_ids=sequence.response_ids,
            response_mask=sequence.response_mask,
            response_logprobs=sequence.log_probs,
            reward_score=score,
            num_turns=len(episode.messages),
            metrics=AgentLoopMetrics(),
            extra_fields=fields | {EPISODE_FIELD: json.dumps(record)},
        )
        outputs.append(output)
    return outputs


def _rollout_fields(episode: Episode, attempt: Attempt, turns: TurnSource) -> dict[str, object]:
    """Returns the fields of a `Rollout` that only the agent loop knows."""
    called = [logged.name for logged in attempt.log if logged.name != MESSAGE_CALL]
    return {
        "ending": episode.ending,
        "counters": {**episode.counters, **turns.costs()},
        "tools": [name for name in called if name[:80] not in episode.unknown_tools],
        "unknown_tools": episode.unknown_tools,
        "turns": turns.drawn,
        "replayed": turns.is_replay,
    }
