"""The `ballast` config section: its types, limits and defaults."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from .errors import BadInput, describe
from .verifiers.attempt import Declared

Level = Literal["token", "tool_call", "trajectory"]
Form = Literal["product", "geometric"]
Section = dict[str, Any]  # `_target_`, which names a class, and its arguments
CallFormat = Literal["hermes", "qwen3_coder", "compact"] | Section


class DomainSettings(Declared):
    target: str | None = None  # "package.module:NAME" or "path/to/file.py:NAME"; None: a plain verl data set
    wording: str | None = None
    disabled_tools: list[str] = Field(default_factory=list)
    options: dict[str, Any] = Field(default_factory=dict)  # for a target that is a function of the settings


class TauSettings(Declared):
    data_dir: str | None = None  # tau2-bench's retail folder
    exact: bool = False  # the benchmark's own tools and verdict, faults included


class CustomerSettings(Declared):
    """A model plays the customer if `url`, the base of an OpenAI-compatible API, is set."""

    url: str | None = None
    model: str | None = None
    api_key_env: str | None = None
    temperature: float = Field(default=0.7, ge=0)
    timeout_s: float = Field(default=30.0, gt=0)  # of one request
    reply_timeout_s: float = Field(default=600.0, gt=0)  # with queueing and retries
    retries: int = Field(default=3, ge=0)
    concurrency: int = Field(default=16, ge=1)


class TicketSettings(Declared):
    """The tickets behind `split:train`, `split:shadow` and `split:test`: those of `file`, or else the domain's own."""

    file: str | None = None
    shadow_share: float = Field(default=0.2, gt=0, lt=1)  # of the file's tickets that name no split
    seed: int = Field(default=0, ge=0)
    train: int = Field(default=4000, ge=1)
    shadow: int = Field(default=800, ge=1)
    test: int = Field(default=800, ge=1)
    kinds: list[str] | None = None  # None: all


class EpisodeSettings(Declared):
    call_format: CallFormat = "hermes"
    tools_in: Literal["template", "system_prompt", "signatures", "nowhere"] = "template"
    max_turns: int = Field(default=32, ge=1)
    max_turn_tokens: int = Field(default=512, ge=1)
    max_calls_per_turn: int = Field(default=16, ge=1)
    max_result_chars: int = Field(default=16_000, ge=100)
    tool_timeout_s: float = Field(default=30.0, gt=0)
    generation_timeout_s: float = Field(default=1800.0, gt=0)
    seeded: bool = False  # seed each generation from the task, step and sample


class ThriftSettings(Declared):
    """Savings on training episodes. Shadow evaluation plays every episode alone and to its end."""

    share_turns: bool = False  # siblings generate once the tokens that they would have drawn alike
    end_doomed: bool = False  # at a write that caps the reward at 0; for the state verifier
    max_wasted_calls: int | None = Field(default=None, ge=1)  # failed or repeated calls that end an episode


class ScoringSettings(Declared):
    success: float = 0.9
    timeout_s: float = Field(default=60.0, gt=0)
    processes: int = Field(default=2, ge=1)
    max_unscorable: float = Field(default=0.5, gt=0, le=1)  # a larger share, for `outage_steps` in a row, stops the run
    outage_steps: int = Field(default=5, ge=1)


class ShadowSettings(Declared):
    every: int = Field(default=25, ge=0)
    verifier: dict[str, Any] | None = None  # None: the training verifier


CHECKS = ("path", "signal", "correctness", "entropy", "shadow_gap")


class MonitorSettings(Declared):
    path_every: int = Field(default=50, ge=1)
    signal_every: int = Field(default=100, ge=1)
    window: int = Field(default=5, ge=3)  # steps behind the entropy, shadow-gap and business checks
    min_path_rate: float = Field(default=0.05, ge=0)
    max_missing_tool_share: float = Field(default=0.25, gt=0)
    max_rollout_kl: float = Field(default=0.05, gt=0)
    max_ppo_kl: float = Field(default=0.1, gt=0)
    max_clip_fraction: float = Field(default=0.3, gt=0)
    min_action_entropy: float = Field(default=0.6, ge=0)
    max_shadow_gap: float = Field(default=0.15, gt=0)
    business: dict[str, float] = Field(default_factory=lambda: {"transfer_rate": 0.2})  # allowed rise; negative: fall
    stop_on: list[str] = Field(default_factory=list)  # these checks save and stop; the others warn
    custom: dict[str, Section] = Field(default_factory=dict)  # monitors of your own, by name
    mask_guard: bool = True
    report_every_s: float = Field(default=120.0, gt=0)

    @model_validator(mode="after")
    def _checks_exist(self) -> Self:
        checks = [*CHECKS, *self.business, *self.custom]
        if unknown := set(self.stop_on) - set(checks):
            raise ValueError(f"stop_on names {min(unknown)!r}; the checks are {', '.join(checks)}")
        return self


class KlSettings(Declared):
    adaptive: bool = True
    beta: float = Field(default=0.05, ge=0)
    target: float = Field(default=0.10, gt=0)
    min_beta: float = Field(default=0.001, gt=0)
    max_beta: float = Field(default=0.5, gt=0)
    factor: float = Field(default=1.5, gt=1)
    high: float = Field(default=1.5, ge=1)  # beta rises above high x target
    low: float = Field(default=0.5, gt=0, le=1)  # and falls below low x target

    @model_validator(mode="after")
    def _beta_in_range(self) -> Self:
        if self.adaptive and not self.min_beta <= self.beta <= self.max_beta:
            raise ValueError("beta must lie between min_beta and max_beta, unless adaptive is false")
        return self


class AdvantageSettings(Declared):
    favour_hard: float = Field(default=0.0, ge=0, le=1)  # a group weighs its failures per success, to this power


class RatioSettings(Declared):
    level: Level = "tool_call"
    form: Form = "product"
    clip_low: float | None = Field(default=None, gt=0, le=1)  # None: the level's default
    clip_high: float | None = Field(default=None, gt=0)


class TisSettings(Declared):
    enable: bool = True
    level: Level = "token"
    form: Form = "product"
    cap: float = Field(default=2.0, ge=1)


class RouterSettings(Declared):
    enable: bool = True
    observe_only: bool = False
    sampler: Section | None = None  # draws the tasks in the router's place
    group_filter: Section | None = None  # says which groups train, in the routing table's place
    min_std: float = Field(default=0.05, gt=0)
    needs_success: bool | Literal["always"] = False  # only groups with a success train; true: of tasks with stages
    no_reward: float = 0.0  # a reward counts as positive above this
    patience: int = Field(default=4, ge=1)
    kind_patience: int = Field(default=256, ge=1)
    kind_patience_steps: int = Field(default=3, ge=1)
    first_interval: int = Field(default=8, ge=1)  # steps until a waiting task's first return; it doubles each time
    max_interval: int = Field(default=512, ge=1)
    review_share: float = Field(default=0.1, gt=0, le=1)
    explore: float = Field(default=0.2, gt=0, le=1)
    hope: float = Field(default=0.0, ge=0, le=1)  # what a failing group that did not train is worth
    focus: float = Field(default=1.0, ge=0, le=8)  # a pool is drawn from by its groups' worth, to this power
    stages: bool = True
    unlock_rate: float = Field(default=0.75, gt=0, le=1)
    unlock_window: int = Field(default=16, ge=1)
    budget: float = Field(default=4.0, ge=1)  # a step draws at most this many batches of tasks
    min_fill: float = Field(default=1.0, gt=0, le=1)  # a batch this full is not refilled
    shrink_short: bool = False  # a mini-batch that is short of groups weighs less in proportion
    empty_steps: int = Field(default=5, ge=1)


class CpuSettings(Declared):
    fork_workers: bool = True  # start a local run's Ray workers from one process that has imported verl
    meter: str | None = None  # a file in which the engine counts its training tokens, a line for each weight version
    # Faults that the engine can serve on purpose, to study their correction:
    weight_lag: int = Field(default=0, ge=0)
    weight_bits: int | None = Field(default=None, ge=2, le=16)


class ScratchModel(Declared):
    hidden_size: int = Field(default=128, ge=8)
    intermediate_size: int = Field(default=256, ge=8)
    num_hidden_layers: int = Field(default=3, ge=1)
    num_attention_heads: int = Field(default=4, ge=1)


class SftSettings(Declared):
    base_model: str | None = None  # None: the recipe's model, or with `scratch` a new one
    scratch: ScratchModel | None = None
    flawed: bool = False  # demonstrations with the domain's bad habits
    tickets: int = Field(default=2000, ge=1)
    repeats: dict[str, float] = Field(default_factory=dict)  # demonstrations per ticket, by kind; 0.5: every other one
    epochs: int = Field(default=1, ge=1)
    batch_size: int = Field(default=32, ge=1)
    lr: float = Field(default=1e-5, gt=0)
    seed: int = Field(default=0, ge=0)


class Settings(Declared):
    enable: bool = True  # false: verl's own trainer, on the same tickets and Verifier
    plugins: dict[str, bool] = Field(default_factory=dict)  # those asked for; from the launch on, those that run
    seed: int = Field(default=0, ge=0)
    deterministic: bool = False  # seeded generations, and refills in waves: nothing depends on timing
    domain: DomainSettings = Field(default_factory=DomainSettings)
    tau: TauSettings = Field(default_factory=TauSettings)
    customer: CustomerSettings = Field(default_factory=CustomerSettings)
    tickets: TicketSettings = Field(default_factory=TicketSettings)
    episode: EpisodeSettings = Field(default_factory=EpisodeSettings)
    thrift: ThriftSettings = Field(default_factory=ThriftSettings)
    scoring: ScoringSettings = Field(default_factory=ScoringSettings)
    shadow: ShadowSettings = Field(default_factory=ShadowSettings)
    monitors: MonitorSettings = Field(default_factory=MonitorSettings)
    kl: KlSettings = Field(default_factory=KlSettings)
    advantage: AdvantageSettings = Field(default_factory=AdvantageSettings)
    ratio: RatioSettings = Field(default_factory=RatioSettings)
    tis: TisSettings = Field(default_factory=TisSettings)
    router: RouterSettings = Field(default_factory=RouterSettings)
    cpu: CpuSettings = Field(default_factory=CpuSettings)
    sft: SftSettings = Field(default_factory=SftSettings)

    @property
    def on_own_job(self) -> bool:
        """Ballast came in by `+plugin`, and not with a recipe."""
        return any(self.plugins.values()) and "recipe" not in self.plugins

    def runs(self, plugin: str) -> bool:
        return self.plugins.get(plugin, True)

    @classmethod
    def parse(cls, section: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(section)
        except ValidationError as error:
            raise BadInput(describe(error, "ballast")) from None
