import inspect
import re
import socket
import subprocess
import sys
from importlib.util import find_spec

import pytest
from commands import write_jsonl
from logs import TOOLS, conversation
from omegaconf import OmegaConf
from support import TAU_DATA
from verl.single_controller.base import Worker
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils.config import validate_config

from verl_plugins.episodes import ToolList
from verl_plugins.errors import BadInput
from verl_plugins.from_logs import write_turn_tickets
from verl_plugins.settings import Settings
from verl_plugins.trainer import verl_internals
from verl_plugins.trainer.config import PACKAGE
from verl_plugins.trainer.launch import callback as launch
from verl_plugins.trainer.launch.checks import check_config
from verl_plugins.trainer.recipe import load_recipe

CONF = PACKAGE / "conf"
RECIPES = sorted(path.stem for path in CONF.glob("*.yaml") if "experiment_name:" in path.read_text())
OPTIONS = [
    f"+{group}={path.stem}" for group in ("baseline", "variant") for path in sorted((CONF / group).glob("*.yaml"))
]
OPTIONS += [f"verifier={path.stem}" for path in sorted((CONF / "verifier").glob("*.yaml"))]


SERVICE = "http://127.0.0.1:1"  # never called
NEEDED = {
    "agent": ("ballast.domain.target=verl_plugins.recipes.aftersales:DOMAIN",),
    "tau": (
        f"ballast.domain.options.data_dir={TAU_DATA}",
        f"ballast.customer.url={SERVICE}",
        "ballast.customer.model=m",
    ),
    "verifier=http": (f"verifier.url={SERVICE}",),
    "verifier=judge": (f"verifier.url={SERVICE}", "verifier.model=m"),
    "verifier=weighted": (f"verifier.parts.judge.verifier.url={SERVICE}", "verifier.parts.judge.verifier.model=m"),
}


def config_of(*overrides, recipe="aftersales_cpu"):
    return load_recipe(recipe, overrides, with_verl=True).config


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [(recipe, ()) for recipe in RECIPES]
    + [(r, (f"+gpus={path.stem}",)) for r in ("aftersales", "math") for path in sorted((CONF / "gpus").glob("*.yaml"))]
    + [(r, (option,)) for r in ("aftersales", "aftersales_cpu") for option in OPTIONS],
)
def test_every_shipped_config_composes_and_passes_verls_validation(recipe, overrides, tmp_path):
    on_disk = (
        f"actor_rollout_ref.model.path={PACKAGE}/recipes/aftersales/start_policy"  # a critic's check opens the model
    )
    if recipe.startswith("tau") and not TAU_DATA.exists():
        pytest.skip("set TAU_RETAIL_DIR to tau2-bench's retail folder")
    needed = [override for key in (recipe.split("_")[0], *overrides) for override in NEEDED.get(key, ())]
    if recipe.startswith("logs"):
        write_jsonl(tmp_path / "logs.jsonl", map(conversation, range(10)))
        write_turn_tickets(tmp_path / "logs.jsonl", ToolList.of(TOOLS), tmp_path / "turns.jsonl")
        needed.append(f"ballast.tickets.file={tmp_path / 'turns.jsonl'}")
    if "+gpus=one_lora" in overrides and not find_spec("vllm"):
        needed.append("actor_rollout_ref.rollout.name=sglang")  # verl imports vLLM to check a LoRA rank
    config = config_of(*overrides, *needed, on_disk, recipe=recipe)
    launch.prepare(config)
    validate_config(config, need_reference_policy(config), need_critic(config))
    OmegaConf.resolve(config)
    assert get_trainer_cls(config.trainer.v1.trainer_mode).__name__.startswith("Ballast") == config.ballast.enable
    assert need_critic(config) == ("+baseline=ppo" in overrides)


def test_verls_own_name_for_the_asynchronous_trainer_selects_ballasts():
    config = config_of("trainer.v1.trainer_mode=colocate_async")
    launch.prepare(config)
    assert get_trainer_cls(config.trainer.v1.trainer_mode).__name__ == "BallastAsyncTrainer"


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("actor_rollout_ref.rollout.n=1", "at least 2"),
        ("reward.reward_model.enable=true", "too late for routing"),
        ("data.train_batch_size=9", "must divide"),
        ("ballast.kl.beta=3", "between min_beta and max_beta"),
        ("ballast.domain.disabled_tools=[x]", "no tool 'x'"),
        ("verifier.partial_min=2", "partial band"),
        ("data.train_files=absent.jsonl", "No such file"),
        ("trainer.v1.trainer_mode=separate_async", "not supported"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(override, cause):
    with pytest.raises(BadInput, match=cause):
        launch.prepare(config_of(override))


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "tau_retail_cpu"])  # that one cannot learn
def test_every_recipe_runs_the_librarys_method(recipe):
    settings, defaults = load_recipe(recipe).settings, Settings()
    if recipe.startswith("logs"):  # calls are drawn as often as messages
        defaults = Settings.parse({"router": {"explore": 1.0, "reuse_steps": 0}})
    if recipe.startswith("math"):  # the reasons are in the recipes
        defaults = Settings.parse({"router": {"reuse_steps": 0}})
    tuned = ("router", "kl") if recipe == "aftersales_cpu" else ()  # the demo; `aftersales_tiny` has the defaults
    assert settings.router.trained_rollouts is None
    for section in {"router", "advantage", "kl", "ratio", "tis"}.difference(tuned):
        assert getattr(settings, section) == getattr(defaults, section)


def test_truncated_sampling_gets_a_warning_that_names_the_bias():
    assert check_config(config_of("actor_rollout_ref.rollout.temperature=0.7"))[1] == []
    (warning,) = check_config(config_of("actor_rollout_ref.rollout.top_p=0.8"))[1]
    assert "biased below 1" in warning


def test_main_ppo_refuses_a_bad_value_before_ray_starts(tmp_path):
    command = [sys.executable, "-m", "verl.trainer.main_ppo", "--config-name", "aftersales_cpu", "ballast.tis.cap=0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.splitlines()[-1].startswith("ballast: ballast.tis.cap: ")
    assert "ray init" not in done.stdout and not list(tmp_path.iterdir())


def test_the_plugin_is_inert_in_a_run_that_does_not_use_it(tmp_path):
    code = "import sys, verl; print(*sorted(name for name in sys.modules if name.startswith('verl_plugins')))"
    loaded = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert loaded.split() == [
        "verl_plugins",
        "verl_plugins.trainer",
        "verl_plugins.trainer.config",
        "verl_plugins.trainer.register",
    ]


PRIVATE = {
    "_submit_batch_to_rollout": "batch",
    "_balance_batch": "batch metrics logging_prefix keep_minibatch",
    "_update_critic": "batch metrics",
    "_compute_metrics": "batch metrics timing_raw global_steps epoch",
    "_log_rollout_data": "batch timing_raw rollout_data_dir",
    "_compute_ref_log_prob": "batch metrics",
    "_compute_advantage": "batch metrics",
    "_update_actor": "batch metrics",
    "_reissue_inflight_prompts": "partition_id",
    **dict.fromkeys(["_validate", "_save_checkpoint", "_init_dataloader", "_shutdown_dump_executor"], ""),
    **dict.fromkeys(["_start_profiling", "_stop_profiling", "_consume_sync_metrics"], ""),
}


PRIVATE_OF_WORKER = {
    "_run_prompt": "prompt sampling_params trajectory trace",
    "_run_agent_loop": "sampling_params trajectory agent_name trace kwargs",
    "_compute_score": "outputs kwargs",
}


def test_the_private_names_of_verls_trainer_and_agent_worker_are_as_ballast_expects():
    assert set(re.findall(r"(?:self\.|def )(_[a-z]\w+)", inspect.getsource(verl_internals))) == {
        *PRIVATE,
        *PRIVATE_OF_WORKER,
    }
    assert list(inspect.signature(Worker._query_dispatch_info).parameters)[:2] == ["self", "mesh_name"]
    for owner, names in ((PPOTrainer, PRIVATE), (verl_internals.WorkerStages.__base__, PRIVATE_OF_WORKER)):
        for name, parameters in names.items():
            found = [
                parameter
                for parameter in inspect.signature(getattr(owner, name)).parameters
                if parameter != "_ray_trace_ctx"
            ]
            assert found[1:] == parameters.split()


def test_the_cpu_back_ends_private_names(tmp_path):
    """The rollout registry, the process group made inside the platform, and the engine's builders."""
    code = """
import torch, verl
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.engine import FSDPEngineWithLMHead as Engine
from verl.workers.rollout.base import get_rollout_class
initialize_global_process_group_ray(timeout_second=60)
print(get_rollout_class("ballast_cpu").__name__, torch.distributed.get_backend())
print(Engine._build_module.__name__, Engine._build_fsdp_module.__name__)
"""
    from verl_plugins.trainer.sft import one_cpu_rank

    with socket.create_server(("127.0.0.1", 0)) as taken:  # as when another process gets the port that verl chose
        env = one_cpu_rank() | {"MASTER_PORT": str(taken.getsockname()[1])}
        done = subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split()[-4:] == ["WeightSender", "gloo", "_build_module", "_build_fsdp_module"], done.stderr
