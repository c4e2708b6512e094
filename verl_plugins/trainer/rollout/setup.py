"""What a job's config and tokenizer make of its episodes: the runner, the verifiers and the early stops."""

from omegaconf import DictConfig, OmegaConf
from transformers import PreTrainedTokenizerBase

from verl_plugins.engine import LOCAL_ROLLOUT
from verl_plugins.episodes import BUILT_IN_FORMATS, ChatTokenizer, EpisodeRunner, TurnSplitter
from verl_plugins.episodes.formats import AUTO, RECIPE_FORMATS
from verl_plugins.loading import load_domain, load_verifier
from verl_plugins.reward import REWARD_FUNCTION, STATE_VERIFIER
from verl_plugins.settings import NO_SAVINGS, RolloutSettings, Settings
from verl_plugins.trainer.config import has_own_manager, plain
from verl_plugins.verifiers import GuardedVerifier


class WorkerSetup:
    """What all episodes of an agent worker share. verl builds a loop for every rollout, so this is built apart."""

    def __init__(self, config: DictConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self.settings = Settings.parse(plain(config.ballast))
        self.runner, self.chat = build_runner(config, self.settings, tokenizer)
        self.savings = usable_savings(config, self.settings)

        self.verifier: GuardedVerifier | None = None  # None: verl's reward workers score
        if not config.reward.custom_reward_function.path and not config.reward.reward_model.enable:
            self.verifier = load_verifier(plain(config.verifier), self.settings)
        self.shadow_verifier = self.verifier
        if self.settings.shadow.verifier:
            self.shadow_verifier = load_verifier(self.settings.shadow.verifier, self.settings)


def build_runner(
    config: DictConfig, settings: Settings, tokenizer: PreTrainedTokenizerBase
) -> tuple[EpisodeRunner, ChatTokenizer]:
    domain = load_domain(settings, live=True)
    chat = ChatTokenizer(tokenizer, domain, settings.episode, plain(config.data.apply_chat_template_kwargs))
    return EpisodeRunner(domain, chat, settings.episode, config.data.max_response_length), chat


def usable_savings(config: DictConfig, settings: Settings) -> RolloutSettings:
    """Returns those of the `ballast.rollout` options that are sound with the job's engine and verifier."""
    if not settings.enable or not settings.runs("router"):
        return NO_SAVINGS
    asked = settings.rollout
    return RolloutSettings(
        share_turns=asked.share_turns and _can_share_turns(config.actor_rollout_ref.rollout),
        end_doomed=asked.end_doomed and _honours_caps(config),
        max_wasted_calls=asked.max_wasted_calls,
    )


def splitter_for_other_loops(
    config: DictConfig, settings: Settings, tokenizer: PreTrainedTokenizerBase
) -> TurnSplitter | None:
    """Returns a reader of tool calls for agent loops that record none, if the job needs one and can have it."""
    if not settings.runs("call_ratio") and settings.tis.level != "tool_call":
        return None
    rollout = config.actor_rollout_ref.rollout
    is_single_turn = rollout.agent.default_agent_loop == "single_turn_agent" and not rollout.multi_turn.enable
    if is_single_turn and not has_own_manager(config):
        return None
    call_format = settings.episode.call_format
    if call_format == AUTO:
        call_format = rollout.multi_turn.format
    if isinstance(call_format, str) and call_format not in (AUTO, *BUILT_IN_FORMATS, *RECIPE_FORMATS):
        return None
    return TurnSplitter(tokenizer, call_format)


def _can_share_turns(rollout: DictConfig) -> bool:
    """Sharing needs each token's true probability, and an engine that can ban one token and keep the others' odds."""
    if rollout.name not in ("vllm", LOCAL_ROLLOUT) or not rollout.calculate_log_probs:
        return False
    if rollout.top_p < 1 or rollout.top_k > 0 or rollout.logprobs_mode != "processed_logprobs":
        return False
    # vLLM refuses a logit bias under speculative decoding.
    if OmegaConf.select(rollout, "engine_kwargs.vllm.speculative_config"):
        return False
    return not (rollout.mtp and rollout.mtp.enable and rollout.mtp.enable_rollout)


def _honours_caps(config: DictConfig) -> bool:
    """Only the state verifier is known to honour a guardrail's cap."""
    reward = config.reward
    if reward.custom_reward_function.path not in (None, REWARD_FUNCTION) or reward.reward_model.enable:
        return False
    return bool(config.verifier["_target_"] == STATE_VERIFIER["_target_"])
