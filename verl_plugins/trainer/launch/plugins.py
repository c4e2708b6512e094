"""Ballast's plugins: what each needs of a verl job, and what it changes in it."""

from collections.abc import Iterator

from omegaconf import DictConfig, OmegaConf

from verl_plugins.engine import LOCAL_ROLLOUT, SHARED_PREFIX_ENGINE
from verl_plugins.reward import REWARD_FUNCTION
from verl_plugins.routing.selection import estimator_of
from verl_plugins.settings import RouterSettings, Settings, TisSettings
from verl_plugins.trainer.config import has_own_manager, plain, sequence_parallel_size

Changes = dict[str, object]  # new values, by their dotted keys
TRAINER_MODES = ("sync", "colocate_async")
DAPO_FILTER = "verl_plugins.routing.filters.RewardsDiffer"
REWARD_METRICS = ("score", "reward", "seq_reward", "seq_final_reward")
DISTILLATION = "distillation.enabled: the job has a loss of its own"


class Plugin:
    """One thing that Ballast can add to a job. It reads the job, and says whether it fits and what it would change."""

    name: str
    purpose: str
    changes_training = True

    def __init__(self, config: DictConfig, settings: Settings) -> None:
        self.config = config
        self.settings = settings
        self.actor = config.actor_rollout_ref.actor
        self.rollout = config.actor_rollout_ref.rollout

    def switched_off(self) -> str | None:
        """Names the setting with which the user has turned it off."""
        return None

    def conflicts(self) -> Iterator[str]:
        """Yields each reason why it cannot work on this job."""
        yield from trainer_conflicts(self.config)

    def own_choice(self) -> str | None:
        """Names a choice of the job's that it would replace. That wins, unless the plugin is asked for by name."""
        return None

    def changes(self) -> Changes:
        return {}


def trainer_conflicts(config: DictConfig) -> Iterator[str]:
    """Yields each reason why Ballast's trainer cannot run this job."""
    mode = config.trainer.v1.trainer_mode
    if not config.trainer.use_v1:
        yield "trainer.use_v1=false: Ballast needs verl's default trainer"
    elif mode not in TRAINER_MODES:
        yield f"trainer.v1.trainer_mode={mode} is not supported: choose {' or '.join(TRAINER_MODES)}"
    if config.actor_rollout_ref.actor.checkpoint.async_save:
        yield "actor.checkpoint.async_save: Ballast cannot commit a checkpoint that is still being written"


def verl_level(tis: TisSettings) -> str | None:
    """Returns verl's name for these importance weights, if it has them."""
    if tis.level == "token":
        return "token"
    return "sequence" if (tis.level, tis.form) == ("trajectory", "product") else None


class Monitors(Plugin):
    """Watches a run, and leaves its weights as they would have been."""

    name = "monitors"
    purpose = "diagnoses the run and writes report.html"
    changes_training = False


class Verifier(Plugin):
    """Scores rollouts with the config's `verifier` section."""

    name = "verifier"
    purpose = "scores the rollouts"
    changes_training = False

    def conflicts(self) -> Iterator[str]:
        if not self.config.get("verifier"):
            yield "no verifier is chosen: add one, as in +verifier=math"

    def own_choice(self) -> str | None:
        reward = self.config.reward
        if reward.custom_reward_function.path not in (None, REWARD_FUNCTION):
            return "the job has its own reward.custom_reward_function"
        if reward.reward_model.enable and not reward.custom_reward_function.path:
            return "the job has its own reward model"
        return None

    def changes(self) -> Changes:
        if self.config.reward.custom_reward_function.path == REWARD_FUNCTION or self._scores_in_the_sandbox():
            return {}
        return {
            "reward.custom_reward_function.path": REWARD_FUNCTION,
            "reward.custom_reward_function.name": "compute_score",
            "reward.custom_reward_function.reward_kwargs.verifier": "${verifier}",
            "reward.custom_reward_function.reward_kwargs.ballast": "${ballast}",
        }

    def _scores_in_the_sandbox(self) -> bool:
        has_tickets = self.config.data.custom_cls.name == "TicketDataset"
        return has_tickets and not self.own_choice() and not has_own_manager(self.config)


class Router(Plugin):
    """Takes the place of verl's data loader and of its choice of finished groups."""

    name = "router"
    purpose = "chooses the tasks, and the groups that train"

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        config = self.config
        reward_model = config.reward.reward_model
        sampler = config.trainer.v1.sampler.custom_sampler
        metric = config.algorithm.filter_groups.metric
        size = self.rollout.n
        if size < 2:
            yield f"actor_rollout_ref.rollout.n={size}: a group needs at least 2 rollouts to compare; set it to 4"
        if self.rollout.temperature <= 0:
            yield "actor_rollout_ref.rollout.temperature must be above 0, or a group's rollouts are all the same"
        if reward_model.enable and not reward_model.enable_resource_pool:
            yield (
                "a colocated reward model scores only after the batch is chosen, too late for routing: "
                "set reward.reward_model.enable_resource_pool=true"
            )
        if sampler and sampler.path:
            yield "the job's own trainer.v1.sampler.custom_sampler chooses its groups"
        if self._has_filter() and metric not in REWARD_METRICS:
            yield f"the job filters groups by {metric}, and the router sees only their rewards"
        if config.algorithm.adv_estimator == "remax":
            yield "algorithm.adv_estimator=remax needs a greedy baseline, which routed groups do not have"
        if config.distillation.enabled:
            yield "distillation.enabled: a teacher has something to teach on every group"

    def changes(self) -> Changes:
        changes: Changes = {}
        if self._has_filter():
            changes["ballast.router.group_filter"] = {"_target_": DAPO_FILTER}
            if self.settings.router.min_fill == RouterSettings().min_fill:  # verl's filter fills every batch
                changes["ballast.router.min_fill"] = 1.0
        if self.config.data.get("agent_loop", "ballast") != "ballast":  # only Ballast's loop can stop at a stage
            changes["ballast.router.stages"] = False
        algorithm = self.config.algorithm
        if algorithm.adv_estimator != "grpo":  # other estimators need their whole sample, as it was drawn
            changes |= {"ballast.router.replay_share": 0.0, "ballast.advantage.favour_hard": 0.0}
        if algorithm.rollout_correction.bypass_mode:  # a replayed episode has no log-probs from the engine
            changes["ballast.router.replay_share"] = 0.0
        if not (self.settings.router.routes and self._can_reuse_groups()):
            changes["ballast.router.reuse_steps"] = 0
        estimator = estimator_of(self.settings.router)
        if estimator and self._needs_whole_groups():
            changes["ballast.router.trained_rollouts"] = None
        elif estimator:
            changes["algorithm.adv_estimator"] = estimator
        return changes

    def _can_reuse_groups(self) -> bool:
        """Their weights need the trainer's own log-probs, and an asynchronous job has chosen how stale it may get."""
        algorithm = self.config.algorithm
        is_sync = self.config.trainer.v1.trainer_mode == "sync"
        return is_sync and algorithm.adv_estimator == "grpo" and not algorithm.rollout_correction.bypass_mode

    def _needs_whole_groups(self) -> bool:
        """The job has chosen advantages that the router cannot work out, or has no rollouts to spare."""
        algorithm = self.config.algorithm
        is_plain_grpo = algorithm.adv_estimator == "grpo" and algorithm.norm_adv_by_std_in_grpo
        has_spare = (self.settings.router.trained_rollouts or 0) < self.rollout.n
        return not (is_plain_grpo and has_spare) or algorithm.use_kl_in_reward or self._has_filter()

    def _has_filter(self) -> bool:
        return bool(self.config.algorithm.filter_groups.enable and not self.settings.router.group_filter)


class AdaptiveKl(Plugin):
    """Steers the job's KL coefficient towards a target KL."""

    name = "adaptive_kl"
    purpose = "adapts the KL coefficient, from its first value on"

    def switched_off(self) -> str | None:
        return "ballast.kl.adaptive=false" if self.settings.kl.beta and not self.settings.kl.adaptive else None

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        algorithm = self.config.algorithm
        has_term = self.actor.use_kl_loss or algorithm.use_kl_in_reward or self.settings.on_own_job
        if not (has_term and self.settings.kl.beta):
            yield "the job has no KL term: set actor_rollout_ref.actor.use_kl_loss=true and a kl_loss_coef above 0"
        elif algorithm.use_kl_in_reward and not self.actor.use_kl_loss and algorithm.kl_ctrl.type != "fixed":
            yield f"algorithm.kl_ctrl.type={algorithm.kl_ctrl.type} already adapts it"
        if self.config.distillation.enabled:
            yield DISTILLATION


class Tis(Plugin):
    """Truncated importance sampling, which corrects for rollouts that are stale or from a different engine."""

    name = "tis"
    purpose = "weighs tokens by their truncated importance"

    def switched_off(self) -> str | None:
        return None if self.settings.tis.enable else "ballast.tis.enable=false"

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        correction = self.config.algorithm.rollout_correction
        if correction.rollout_is is not None:
            yield f"the job has its own weights, algorithm.rollout_correction.rollout_is={correction.rollout_is}"
        if correction.bypass_mode:
            yield "algorithm.rollout_correction.bypass_mode leaves no old policy to weight by"
        if self.config.distillation.enabled:
            yield DISTILLATION

    def own_choice(self) -> str | None:
        return None if self.rollout.calculate_log_probs else "the job has rollout.calculate_log_probs=false"

    def changes(self) -> Changes:
        changes: Changes = {"actor_rollout_ref.rollout.calculate_log_probs": True}
        level = verl_level(self.settings.tis)
        if level:
            changes["algorithm.rollout_correction.rollout_is"] = level
            changes["algorithm.rollout_correction.rollout_is_threshold"] = self.settings.tis.cap
        return changes


class CallRatio(Plugin):
    """Replaces PPO's ratio for each token with one for each tool call."""

    name = "call_ratio"
    purpose = "clips one ratio for each tool call"

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        mode = self.actor.policy_loss.loss_mode
        if mode != "vanilla":
            yield f"the job has its own ratio, policy_loss.loss_mode={mode}"
        if self.actor.use_kl_loss and self.actor.kl_loss_type not in ("low_var_kl", "k3"):
            yield f"its loss has only the k3 estimator, and the job has kl_loss_type={self.actor.kl_loss_type}"
        if self.config.distillation.enabled:
            yield DISTILLATION

    def changes(self) -> Changes:
        if self.actor.loss_agg_mode != "seq-mean-token-sum-norm" or self.actor.loss_scale_factor:
            return {}
        # verl would divide by each micro-batch's longest response.
        return {"actor_rollout_ref.actor.loss_scale_factor": self.config.data.max_response_length}


class SharedPrefix(Plugin):
    """Puts an engine in the place of verl's FSDP engine that computes a prefix once for all the rows that have it."""

    name = "shared_prefix"
    purpose = "computes a prefix that rows share once, in the old, reference and training passes"

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        model = self.config.actor_rollout_ref.model
        if self.actor.strategy not in ("fsdp", "fsdp2"):
            yield f"it extends the FSDP engine, and the job has strategy={self.actor.strategy}"
        if self.config.trainer.device not in ("cuda", "cpu"):
            yield f"it has no engine for trainer.device={self.config.trainer.device}"
        if sequence_parallel_size(self.config) > 1:
            yield "sequence parallelism splits the rows"
        if model.use_fused_kernels:
            yield "model.use_fused_kernels replaces the model's forward pass"
        if not model.use_remove_padding:
            yield "it needs model.use_remove_padding=true"
        if self.actor.get("calculate_sum_pi_squared"):
            yield "it does not compute actor.calculate_sum_pi_squared"
        if self.config.distillation.enabled:
            yield DISTILLATION

    def own_choice(self) -> str | None:
        if OmegaConf.select(self.rollout, "name") == LOCAL_ROLLOUT:  # the in-process back end is built on it
            return None
        return "it would replace FlashAttention, and has not been measured on CUDA: ask for it by name"

    def changes(self) -> Changes:
        given = plain(self.config.actor_rollout_ref.model.external_lib) or []
        modules = [given] if isinstance(given, str) else given
        if self.config.trainer.device == "cpu" or SHARED_PREFIX_ENGINE in modules:  # the CPU's engine is built on it
            return {}
        return {"actor_rollout_ref.model.external_lib": [*modules, SHARED_PREFIX_ENGINE]}


PLUGINS: tuple[type[Plugin], ...] = (Monitors, Verifier, Router, AdaptiveKl, Tis, CallRatio, SharedPrefix)
