"""Which plugins a job gets, and what changes in it."""

import copy
import itertools
import json
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from verl_plugins.cli.main import main
from verl_plugins.errors import BadInput
from verl_plugins.trainer.launch import callback as launch
from verl_plugins.trainer.launch.plan import make_plan
from verl_plugins.trainer.launch.plugins import PLUGINS
from verl_plugins.trainer.recipe import load_recipe

NAMES = [plugin.name for plugin in PLUGINS]
ACTOR = "actor_rollout_ref.actor"
GRPO = ("algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=4", f"{ACTOR}.use_kl_loss=true")
EXAMPLES = Path(__file__).parents[2] / "shared/verl-jobs.jsonl"


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert main(["plan", *arguments, "--json"]) == 0
        shown = json.loads(capsys.readouterr().out)
        return {name: choice["reason"] for name, choice in shown["plugins"].items() if not choice["on"]}, shown[
            "changed"
        ]

    return run


def flat(node, prefix=""):
    if not isinstance(node, dict):
        return {prefix[1:]: node}
    return {key: value for name, child in node.items() for key, value in flat(child, f"{prefix}.{name}").items()}


def test_every_set_of_plugins_runs_just_those():
    job = load_recipe("ppo_trainer", [*GRPO, "+verifier=math", f"+plugin=[{','.join(NAMES)}]"], with_verl=True)
    assert job.settings.plugins == dict.fromkeys(NAMES, True)
    for names in (chosen for size in range(1, len(NAMES) + 1) for chosen in itertools.combinations(NAMES, size)):
        made = make_plan(job.config, job.settings.model_copy(update={"plugins": dict.fromkeys(names, True)}))
        assert tuple(name for name, choice in made.plugins.items() if choice.on) == names
        assert bool(made.changed) == bool({"verifier", "tis", "shared_prefix"} & set(names))


@pytest.mark.parametrize(
    ("override", "aside"),
    [
        ("actor_rollout_ref.rollout.n=1", {"router"}),
        ("reward.reward_model.enable=true", {"router"}),
        ("trainer.v1.sampler.custom_sampler.path=mine.py", {"router"}),
        ("algorithm.filter_groups={enable: true, metric: acc}", {"router"}),
        (f"{ACTOR}.policy_loss.loss_mode=gspo", {"call_ratio"}),
        (f"{ACTOR}.use_kl_loss=false", {"adaptive_kl"}),
        ("algorithm.rollout_correction.rollout_is=sequence", {"tis"}),
        ("+ballast.plugins.tis=false", {"tis"}),
        ("distillation.enabled=true", {"router", "adaptive_kl", "tis", "call_ratio", "shared_prefix"}),
        (f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=2", {"shared_prefix"}),
        ("ballast.router.observe_only=true", {"router", "adaptive_kl", "tis", "call_ratio", "shared_prefix"}),
        ("trainer.use_v1=false", set(NAMES)),
        ("ballast.enable=false", set(NAMES)),
    ],
)
def test_the_jobs_own_choices_win(plan, override, aside):
    found, changed = plan(*GRPO, override)
    assert found.keys() == aside | {"verifier", "shared_prefix"}
    assert list(changed) == ([] if "tis" in aside else ["algorithm.rollout_correction.rollout_is"])
    assert ("FlashAttention" not in found["shared_prefix"]) == ("shared_prefix" in aside)


@pytest.mark.parametrize(
    ("arguments", "is_on"),
    [
        (["+plugin=ballast"], False),
        (["--config-name=aftersales"], False),
        (["+plugin=[ballast,shared_prefix]"], True),
        (["--config-name=aftersales", "+ballast.plugins.shared_prefix=true"], True),
        (["--config-name=aftersales_cpu"], True),
    ],
)
def test_on_cuda_prefixes_are_shared_only_if_asked_for_by_name(plan, arguments, is_on):
    aside, changed = plan(*arguments)
    assert ("shared_prefix" not in aside) == is_on
    assert ("actor_rollout_ref.model.external_lib" in changed) == (is_on and "cpu" not in arguments[0])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([f"{ACTOR}.use_kl_loss=true"], {f"{ACTOR}.kl_loss_coef": [0.001, 0.2]}),
        (["algorithm.use_kl_in_reward=true"], {"algorithm.kl_ctrl.kl_coef": [0.001, 0.2]}),
        ([], {f"{ACTOR}.use_kl_loss": [False, True], f"{ACTOR}.kl_loss_coef": [0.001, 0.2]}),
    ],
)
def test_an_explicit_beta_wins_and_is_announced(plan, overrides, expected):
    aside, changed = plan("+plugin=adaptive_kl", "ballast.kl.beta=0.2", *overrides)
    assert changed == expected and "adaptive_kl" not in aside


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["+plugin=router"], "router: actor_rollout_ref.rollout.n=1"),
        (["+plugin=adaptive_kl"], "has no KL term"),
        (["+plugin=verifier"], "+verifier=math"),
        (["+plugin=call_ratio", f"{ACTOR}.policy_loss.loss_mode=gspo"], "loss_mode=gspo"),
        (["algorithm.adv_estimator=grpo_sampled"], "set ballast.router.trained_rollouts"),
        (["+ballast.plugins.ruter=true"], "no plugin 'ruter'"),
        (["--config-name=aftersales", "+plugin=router"], "A recipe has them all"),
    ],
)
def test_a_plugin_that_is_asked_for_and_cannot_work_is_refused(capsys, arguments, cause):
    assert main(["plan", *arguments]) == 2 and cause in capsys.readouterr().err


def test_a_launch_changes_only_what_it_announces():
    overrides = ["+plugin=ballast", "+verifier=math", "ballast.kl.beta=0.2", "trainer.default_local_dir=/run"]
    config = load_recipe("ppo_trainer", [*overrides, *GRPO[:2]], with_verl=True).config
    before = flat(OmegaConf.to_container(copy.deepcopy(config)))
    announced = launch.prepare(config).changed
    changed = {key for key, value in flat(OmegaConf.to_container(config)).items() if before.get(key) != value}
    assert {key for key in changed if not key.startswith("ballast.")} == {*announced, "trainer.v1.trainer_mode"}


@pytest.mark.skipif(not EXAMPLES.exists(), reason="needs the command lines of verl's examples")
def test_verls_examples_take_the_plugin_and_keep_their_kl(plan):
    for line in EXAMPLES.read_text().splitlines():
        aside, changed = plan(*json.loads(line)["overrides"], "+plugin=ballast")
        assert "monitors" not in aside and changed.keys() <= {
            "algorithm.rollout_correction.rollout_is",
            "actor_rollout_ref.actor.loss_scale_factor",
        }


def prepared(*overrides, config_name="ppo_trainer"):
    config = load_recipe(config_name, ["trainer.default_local_dir=/run", *overrides], True).config
    launch.prepare(config)
    return config


@pytest.mark.parametrize(
    "job", [["+plugin=ballast"], ["+plugin=router"], "aftersales", "aftersales_smollm", "math_cpu"]
)
def test_whole_groups_train_with_verls_grpo_by_default(job):
    config = prepared(config_name=job) if isinstance(job, str) else prepared(*GRPO, *job)
    router = config.ballast.router
    assert (config.algorithm.adv_estimator, router.trained_rollouts, router.replay_share) == ("grpo", None, 0)


@pytest.mark.parametrize(
    ("override", "steps"),
    [
        ("+variant=dr_grpo", 2),
        ("+baseline=ppo", 0),
        ("+baseline=dapo", 0),
        ("ballast.router.enable=false", 0),
        ("trainer.v1.trainer_mode=colocate_async", 0),
        ("algorithm.rollout_correction.bypass_mode=true", 0),
    ],
)
def test_a_recipe_reuses_groups_only_where_their_weights_are_sound(override, steps):
    assert prepared(override, config_name="aftersales").ballast.router.reuse_steps == steps


def test_an_observing_router_is_off_in_the_plan_and_so_reuses_nothing():
    assert not prepared("ballast.router.observe_only=true", config_name="aftersales").ballast.plugins.router


def test_a_users_own_job_reuses_groups_only_if_asked():
    assert prepared(*GRPO, "+plugin=ballast").ballast.router.reuse_steps == 0
    assert prepared(*GRPO, "+plugin=ballast", "ballast.router.reuse_steps=1").ballast.router.reuse_steps == 1


def test_naming_the_plugins_one_by_one_gives_the_same_job():
    named = prepared(*GRPO, "+plugin=[monitors,router,adaptive_kl,tis,call_ratio]")
    every = flat(OmegaConf.to_container(prepared(*GRPO, "+plugin=ballast")))
    assert flat(OmegaConf.to_container(named)) | {"ballast.plugins.ballast": True} == every


TWO, BEST, WHOLE = "ballast.router.trained_rollouts=2", "ballast.router.pick=best", [2, None]


@pytest.mark.parametrize(
    ("overrides", "key", "change"),
    [
        ([], "algorithm.adv_estimator", ["grpo", "grpo_sampled"]),
        ([BEST], "algorithm.adv_estimator", ["grpo", "best_and_worst"]),
        ([BEST, "ballast.router.trained_rollouts=1"], "algorithm.adv_estimator", ["grpo", "best_rollout"]),
        (["algorithm.adv_estimator=rloo"], "ballast.router.trained_rollouts", WHOLE),
        (["algorithm.norm_adv_by_std_in_grpo=false"], "ballast.router.trained_rollouts", WHOLE),
        (["algorithm.use_kl_in_reward=true"], "ballast.router.trained_rollouts", WHOLE),
        (["actor_rollout_ref.rollout.n=2"], "ballast.router.trained_rollouts", WHOLE),
    ],
)
def test_training_on_fewer_rollouts_is_a_named_estimator_that_never_replaces_the_jobs_own(plan, overrides, key, change):
    assert plan(*GRPO, "+plugin=router", TWO, *overrides)[1] == {key: change}


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ("router.sampler={rollouts: 2}", "_target_ is not set"),
        ("router.sampler={_target_: no.such:Class}", "cannot load no.such:Class"),
        ("router.sampler={_target_: verl_plugins.routing.filters.KeepAll}", "has no draw"),
        ("router.group_filter={_target_: verl_plugins.routing.filters.KeepAll, gap: 1}", "takes no arguments"),
        ("monitors.custom.mine={_target_: builtins.dict}", "has no check"),
        ("episode.call_format={_target_: io.StringIO}", "has no opening"),
    ],
)
def test_a_part_that_cannot_work_is_refused_before_the_run(section, cause):
    with pytest.raises(BadInput, match=cause):
        launch.prepare(load_recipe("aftersales_cpu", [f"++ballast.{section}"], with_verl=True).config)
