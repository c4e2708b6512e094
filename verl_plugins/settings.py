"""The `ballast` config section: its types, limits and defaults. `make docs` lists them in docs/reference.md."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from verl_plugins.errors import BadInput, describe
from verl_plugins.verifiers import StrictModel

Level = Literal["token", "tool_call", "trajectory"]
Form = Literal["product", "geometric"]
Section = dict[str, Any]  # `_target_`, which names a class, and its arguments
CallFormat = str | Section


class DomainSettings(StrictModel):
    """The [tools and the sandbox](environments.md) in which tickets are worked."""

    target: str | None = None
    """The Domain, as `package.module:NAME` or `file.py:NAME`. Leave it unset for a plain verl data set."""
    environment: Section | None = None
    """[An environment](environments.md), such as an MCP server, whose tools are added to any of the target's."""
    policy: str | None = None
    """The system prompt, in place of the domain's own."""
    verl_tools: dict[str, str | None] = Field(default_factory=dict)
    """The paths of verl's own tools. A recipe fills them in from `actor_rollout_ref.rollout.multi_turn`."""
    wording: str | None = None
    """Which of the domain's wordings to use. The default is its first."""
    disabled_tools: list[str] = Field(default_factory=list)
    """Tools that the model is not given. Tickets that need one wait in quarantine."""
    guardrails: list[Section] = Field(default_factory=list)
    """[Guardrails](tickets.md#rubrics) for every ticket. A ticket's own replaces one of the same name."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Your own values, for a target that is a function of the settings."""

    @property
    def is_set(self) -> bool:
        return bool(self.target or self.environment or any(self.verl_tools.values()))


class CustomerSettings(StrictModel):
    """A model that plays the customer, in place of the scripted one."""

    url: str | None = None
    """The base of an OpenAI-compatible API. Setting it turns the simulated customer on."""
    model: str | None = None
    """The model's name on that server."""
    api_key_env: str | None = None
    """The environment variable that holds the key."""
    temperature: float = Field(default=0.7, ge=0)
    """The customer's sampling temperature."""
    timeout_s: float = Field(default=30.0, gt=0)
    """The time allowed for one request."""
    reply_timeout_s: float = Field(default=600.0, gt=0)
    """The time allowed for a reply, with queueing and retries."""
    retries: int = Field(default=3, ge=0)
    """How often a failed request is sent again."""
    concurrency: int = Field(default=16, ge=1)
    """The most requests in flight from each worker."""
    reads: bool = True
    """Unless the verifier has a judge, this model also [decides consent and claims](tickets.md#a-judge)."""


class TicketSettings(StrictModel):
    """The [tickets](tickets.md) behind `split:train`, `split:shadow` and `split:test`."""

    file: str | None = None
    """Your ticket file. Without one, the domain generates tickets."""
    shadow_share: float = Field(default=0.2, gt=0, lt=1)
    """Of the file's tickets that name no split, the share that is held out."""
    seed: int = Field(default=0, ge=0)
    """The seed of generated tickets."""
    train: int = Field(default=4000, ge=1)
    """How many training tickets are generated."""
    shadow: int = Field(default=800, ge=1)
    """How many shadow tickets are generated."""
    test: int = Field(default=800, ge=1)
    """How many test tickets are generated."""
    kinds: list[str] | None = None
    """Keep only tickets of these kinds."""


class EpisodeSettings(StrictModel):
    """The form and the limits of [an episode](environments.md#tool-calls-and-thinking)."""

    call_format: CallFormat = "auto"
    """How calls are written. `auto` takes the format of the model's chat template."""
    tools_in: Literal["template", "system_prompt", "signatures", "nowhere"] = "template"
    """Where tools are listed: by the chat `template`, as schemas in the `system_prompt`, as one-line `signatures`
    there, or `nowhere`."""
    max_turns: int = Field(default=32, ge=1)
    """An episode ends after this many turns of the model."""
    max_turn_tokens: int = Field(default=512, ge=1)
    """An episode ends at a turn that reaches this many tokens, not counting its thinking."""
    max_thinking_tokens: int = Field(default=4096, ge=1)
    """Thinking that reaches this many tokens is closed, and the model must answer."""
    max_calls_per_turn: int = Field(default=16, ge=1)
    """The most calls of one turn that are run."""
    max_result_chars: int = Field(default=16_000, ge=100)
    """A longer tool result is cut."""
    tool_timeout_s: float = Field(default=30.0, gt=0)
    """A slower tool makes the episode unscorable."""
    generation_timeout_s: float = Field(default=1800.0, gt=0)
    """A slower generation makes the episode unscorable."""
    seeded: bool = False
    """Seed each generation from the task, the step and the sample's number."""


class RolloutSettings(StrictModel):
    """[Cheaper training episodes](method.md#cheaper-episodes). Shadow episodes are played in full."""

    share_turns: bool = False
    """A group's rollouts generate once the tokens that they would have drawn alike."""
    end_doomed: bool = True
    """End an episode at a write that has capped its reward at 0. This needs `verifier=state`."""
    max_wasted_calls: int | None = Field(default=None, ge=1)
    """End an episode after this many failed or repeated calls. Too low a limit prevents recovery."""


NO_SAVINGS = RolloutSettings(end_doomed=False)


class ScoringSettings(StrictModel):
    """How [verifiers](tickets.md#verifiers) are run."""

    success: float = 0.9
    """A reward of at least this is a success."""
    timeout_s: float = Field(default=60.0, gt=0)
    """A slower verdict makes the rollout unscorable."""
    processes: int = Field(default=2, ge=1)
    """Verifier processes for each worker."""
    max_unscorable: float = Field(default=0.5, gt=0, le=1)
    """A step fails if at least this share of its rollouts is unscorable."""
    outage_steps: int = Field(default=5, ge=1)
    """The run stops after this many failed steps in a row."""


class ShadowSettings(StrictModel):
    """Evaluation on [the shadow set](operating.md#the-shadow-set)."""

    every: int = Field(default=25, ge=0)
    """Steps between evaluations, in a recipe. Your own job keeps its `trainer.test_freq`."""
    verifier: Section | None = None
    """A stricter verifier for the shadow set. The default is the training verifier."""


CHECKS = ("path", "signal", "correctness", "entropy", "shadow_gap")


class MonitorSettings(StrictModel):
    """The limits of [the monitors](operating.md#monitors)."""

    path_every: int = Field(default=50, ge=1)
    """Steps between `path` checks."""
    signal_every: int = Field(default=100, ge=1)
    """Steps between `signal` checks."""
    window: int = Field(default=5, ge=3)
    """How many steps the entropy, shadow-gap and business checks look back."""
    min_path_rate: float = Field(default=0.05, ge=0)
    """The least share of groups that must have a positive reward."""
    max_missing_tool_share: float = Field(default=0.25, gt=0)
    """The largest share of tasks that may wait for a missing tool."""
    max_rollout_kl: float = Field(default=0.05, gt=0)
    """The largest KL between the rollout engine and the trainer."""
    max_ppo_kl: float = Field(default=0.1, gt=0)
    """The largest KL that one batch's updates may cause."""
    max_clip_fraction: float = Field(default=0.3, gt=0)
    """The largest share of tokens whose ratio is clipped."""
    min_action_entropy: float = Field(default=0.6, ge=0)
    """The least entropy over the tools called, in nats."""
    max_shadow_gap: float = Field(default=0.15, gt=0)
    """How far training reward may be above shadow reward."""
    business: dict[str, float] = Field(default_factory=lambda: {"transfer_rate": 0.2})
    """By metric, how far it may rise from the start. A negative number limits a fall."""
    stop_on: list[str] = Field(default_factory=list)
    """These checks save the run and stop it. The others only warn."""
    custom: dict[str, Section] = Field(default_factory=dict)
    """[Your own monitors](extending.md#a-monitor), by name."""
    mask_guard: bool = True
    """Stop the run if tool or customer tokens would be trained on."""
    report_every_s: float = Field(default=120.0, gt=0)
    """Seconds between refreshes of report.html."""

    @model_validator(mode="after")
    def _checks_exist(self) -> Self:
        checks = [*CHECKS, *self.business, *self.custom]
        if unknown := set(self.stop_on) - set(checks):
            raise ValueError(f"stop_on names {min(unknown)!r}; the checks are {', '.join(checks)}")
        return self


class KlSettings(StrictModel):
    """[The KL coefficient](method.md#adaptive-beta), beta."""

    controller: Section | None = None
    """[A class that chooses beta](extending.md#a-kl-controller) in place of the rule below."""
    adaptive: bool = True
    """Steer beta towards the target. If false, it keeps its first value."""
    beta: float = Field(default=0.05, ge=0)
    """The first value. With `+plugin`, the default is the job's own coefficient."""
    target: float = Field(default=0.3, gt=0)
    """The KL per generated token that is aimed at."""
    min_beta: float | None = Field(default=None, gt=0)
    """Beta never falls below this. With null, that is 0.02, or its first value if that is lower."""
    max_beta: float = Field(default=0.5, gt=0)
    """Beta never rises above this."""
    factor: float = Field(default=1.5, gt=1)
    """One adjustment multiplies or divides beta by this."""
    high: float = Field(default=1.5, ge=1)
    """Beta rises when the KL is above this many times the target."""
    low: float = Field(default=0.5, gt=0, le=1)
    """Beta falls when the KL is below this many times the target."""

    @property
    def floor(self) -> float:
        # From much lower, beta would need many steps to answer a sudden drift.
        return self.min_beta or min(0.02, self.beta)

    @model_validator(mode="after")
    def _beta_in_range(self) -> Self:
        if self.adaptive and not 0 < self.floor <= self.beta <= self.max_beta:
            raise ValueError("beta must be above 0, and lie between min_beta and max_beta, unless adaptive is false")
        return self


class AdvantageSettings(StrictModel):
    """[Advantages](method.md#advantages), when the router is on and the estimator is GRPO."""

    favour_hard: float = Field(default=0.0, ge=0, le=1)
    """A group's advantages are multiplied by its failures per success, to this power. Raise it when a common
    kind of ticket erases the behaviour that a rare, similar one needs."""


class RatioSettings(StrictModel):
    """[The clipped ratio](method.md#one-ratio-for-each-tool-call)."""

    level: Level = "tool_call"
    """What gets one ratio: a `token`, a `tool_call` or a `trajectory`."""
    form: Form = "product"
    """The `product` of its tokens' ratios, or their `geometric` mean."""
    clip_low: float | None = Field(default=None, gt=0, le=1)
    """How far below 1 the ratio is clipped. Each level has a default."""
    clip_high: float | None = Field(default=None, gt=0)
    """How far above 1 the ratio is clipped. Each level has a default."""


class TisSettings(StrictModel):
    """[Truncated importance sampling](method.md#importance-weights)."""

    enable: bool = True
    """Weigh tokens by their importance."""
    level: Level = "token"
    """What gets one weight: a `token`, a `tool_call` or a `trajectory`."""
    form: Form = "product"
    """The `product` of its tokens' weights, or their `geometric` mean."""
    cap: float = Field(default=2.0, ge=1)
    """The largest weight."""


class RouterSettings(StrictModel):
    """[The router](method.md#the-router)."""

    enable: bool = True
    """If false, tasks come in verl's order, and every group with two scorable rollouts trains."""
    observe_only: bool = False
    """Train as stock verl would, and only log the routes."""
    sampler: Section | None = None
    """[A class that draws the tasks](extending.md#a-task-sampler) in the router's place."""
    group_filter: Section | None = None
    """[A class that says which groups train](extending.md#a-group-filter), in place of the routes."""
    reuse_steps: int = Field(default=2, ge=0)
    """A group [trains again](method.md#reusing-groups) in this many later steps. With `+plugin`, the default is 0."""
    trained_rollouts: int | None = Field(default=None, ge=1)
    """[Train on only this many](method.md#options-that-are-off-by-default) of a group. With null, all train."""
    pick: Literal["by_advantage", "best"] = "by_advantage"
    """How those are chosen. `by_advantage` keeps GRPO's expected gradient, and `best` does not."""
    replay_share: float = Field(default=0.0, ge=0, le=1)
    """The share of a batch that goes to [self-imitation](method.md#options-that-are-off-by-default)."""
    min_std: float = Field(default=0.05, gt=0)
    """A group trains only if its rewards have at least this standard deviation."""
    min_credit: float = Field(default=0.15, ge=0, le=1)
    """A group is all wrong if its rewards lie between 0 and this share of a success, as with a reward for format."""
    needs_success: bool | Literal["always"] = False
    """With `always`, only groups with a success train. `true` asks that only of tasks with stages."""
    no_reward: float = 0.0
    """A reward counts as progress only above this."""
    patience: int = Field(default=4, ge=1)
    """A task is set aside after this many groups in a row without progress."""
    kind_patience: int = Field(default=256, ge=1)
    """A kind that never succeeded is quarantined after this many such groups."""
    kind_patience_steps: int = Field(default=3, ge=1)
    """Those groups must also span this many steps."""
    first_interval: int = Field(default=8, ge=1)
    """Steps until a waiting task first returns. The wait doubles each time."""
    max_interval: int = Field(default=512, ge=1)
    """The longest wait, in steps."""
    review_share: float = Field(default=0.1, gt=0, le=1)
    """The largest share of a step's tasks that are mastered or quarantined ones, tried again."""
    explore: float = Field(default=0.2, gt=0, le=1)
    """The share of draws that is spread evenly over the kinds."""
    failure_weight: float = Field(default=0.0, ge=0, le=1)
    """Raise it to keep drawing kinds that fail. At 1, a failing group counts like one that trained."""
    priority_exponent: float = Field(default=1.0, ge=0, le=8)
    """Raise it to draw more from the pools whose groups train most often. At 0 that plays no part."""
    stages: bool = True
    """Train a task that has stages one stage at a time, until it succeeds."""
    unlock_rate: float = Field(default=0.5, gt=0, le=1)
    """The next stage opens when this share of recent rollouts passes the current one."""
    unlock_window: int = Field(default=16, ge=1)
    """How many recent rollouts that looks at."""
    budget: float = Field(default=4.0, ge=1)
    """A step draws at most this many batches of tasks."""
    min_fill: float = Field(default=0.5, gt=0, le=1)
    """No more tasks are drawn once the batch is expected to be this full."""
    shrink_short: bool = False
    """Scale down the gradient of a mini-batch that is short of groups, which is mostly noise late in a run."""
    empty_steps: int = Field(default=5, ge=1)
    """The run ends after this many steps, and one more, in which no group trained."""

    @property
    def routes(self) -> bool:
        """The router acts on its routes, and does not only log them."""
        return self.enable and not self.observe_only


class CpuSettings(StrictModel):
    """The [in-process engine](scaling.md#without-vllm)."""

    use_gpu: bool = False
    """Run on the machine's GPU if it has one. `backend=local` sets it."""
    fork_workers: bool = True
    """Start a local run's Ray workers from one process that has imported verl, which is faster."""
    meter: str | None = None
    """A file in which the engine counts its training tokens, a line for each step."""
    server: Section | None = None
    """A subclass of the rollout engine as `target`, and its arguments. `+fault=engine` sets one that samples
    from weights that are `weight_lag` steps old, or rounded to `weight_bits`."""


class ScratchModel(StrictModel):
    """The size of a new Llama, trained from random weights."""

    hidden_size: int = Field(default=128, ge=8)
    intermediate_size: int = Field(default=256, ge=8)
    num_hidden_layers: int = Field(default=3, ge=1)
    num_attention_heads: int = Field(default=4, ge=1)


class SftSettings(StrictModel):
    """`ballast sft`, which makes a start policy."""

    base_model: str | None = None
    """The model to fine-tune. The default is the recipe's, or with `scratch` a new one."""
    scratch: ScratchModel | None = None
    """Train a tiny Llama from random weights. `{}` gives the default size."""
    flawed: bool = False
    """Give the demonstrations the domain's bad habits."""
    tickets: int = Field(default=2000, ge=1)
    """How many tickets are demonstrated."""
    repeats: dict[str, float] = Field(default_factory=dict)
    """Demonstrations per ticket, by kind. The default is 1, and 0.5 takes every other ticket."""
    epochs: int = Field(default=1, ge=1)
    """Passes over the demonstrations."""
    batch_size: int = Field(default=32, ge=1)
    """Demonstrations per update."""
    lr: float = Field(default=1e-5, gt=0)
    """The peak learning rate, after a warm-up and before a cosine decay."""
    seed: int = Field(default=0, ge=0)
    """The seed of the habits and of training."""


class Settings(StrictModel):
    """The settings that belong to no section."""

    enable: bool = True
    """If false, verl's own trainer runs, on the same tickets and verifier."""
    plugins: dict[str, bool] = Field(default_factory=dict)
    """The [plugins](quickstart.md#add-a-plugin-to-your-job) asked for. `+plugin` fills it in, and the launch
    replaces it with those that run."""
    seed: int = Field(default=0, ge=0)
    """The seed of the router's draws, and on a CPU of sampling."""
    deterministic: bool = False
    """[Make a run repeat exactly](operating.md#deterministic-mode), at some cost in speed."""
    domain: DomainSettings = Field(default_factory=DomainSettings)
    customer: CustomerSettings = Field(default_factory=CustomerSettings)
    tickets: TicketSettings = Field(default_factory=TicketSettings)
    episode: EpisodeSettings = Field(default_factory=EpisodeSettings)
    rollout: RolloutSettings = Field(default_factory=RolloutSettings)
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
    def parse(cls, section: Mapping[str, object]) -> Self:
        try:
            return cls.model_validate(section)
        except ValidationError as error:
            raise BadInput(describe(error, "ballast")) from None
