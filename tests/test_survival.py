"""Real runs that are killed, starved or spread over a cluster. `make drills` runs the cases that are marked so."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from cluster import BIN, Cluster, has_only_loopback
from launching import FEW_TICKETS, RECIPES, SMALL, Launch, Running, read_lines
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from verl_plugins.cli.main import main

pytestmark = pytest.mark.training

# The KL target is so low that beta both falls and rises, and the interval so short that tasks come back for review.
REPEATABLE = (
    *FEW_TICKETS,
    "data.train_batch_size=8",
    "actor_rollout_ref.actor.ppo_mini_batch_size=8",
    "ballast.deterministic=true",
    "ballast.kl.beta=0.05",
    "ballast.kl.target=0.002",
    "ballast.rollout.end_doomed=false",  # as with a user's own verifier, which the cluster's job has
    "ballast.router.first_interval=2",
    "ballast.router.reuse_steps=2",
    "ballast.shadow.every=4",
    "trainer.save_freq=2",
    "trainer.total_training_steps=6",
)
SAVING_EVERY_STEP = (*SMALL, *FEW_TICKETS, "trainer.val_before_train=false", "trainer.save_freq=1")
FLAKY = (
    "ballast.domain.target=hindered:FLAKY",
    "verifier._target_=hindered.FlakyVerifier",
    "ballast.deterministic=false",
    "ballast.episode.tool_timeout_s=0.5",
    "ballast.scoring.timeout_s=0.5",
)
EXIT_WITHIN_S = 90
QUERY = "model.layers.0.self_attn.q_proj"
VERIFIER = """
from helper import NAME
from verl_plugins.verifiers import StateVerifier

class Mine(StateVerifier):
    def verify(self, attempt):
        verdict = super().verify(attempt)
        verdict.metrics[NAME] = 1.0
        return verdict
"""
RECIPE = """
defaults: [aftersales_cpu, _self_]
verifier: {_target_: "mine.py:Mine"}
trainer: {nnodes: 2}
actor_rollout_ref:
  actor: {ppo_max_token_len_per_gpu: 432}  # several micro-batches on each rank
"""


def drill(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.drill)


def steps_of(run):
    return [line["data"] for line in read_lines(run / "metrics.jsonl") if line["step"]]


def whole_checkpoints(run):
    return sorted(int(state.parts[-3].split("_")[-1]) for state in run.glob("global_step_*/ballast/state.json"))


def logged(name, step):
    return lambda run: (run / name).exists() and f'{{"step": {step},'.encode() in (run / name).read_bytes()


def written(pattern):
    return lambda run: any(run.glob(pattern))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("unbroken"), "aftersales_cpu", *REPEATABLE)


@pytest.mark.parametrize(
    ("has_come", "left_whole"),
    [
        pytest.param(written("global_step_4/actor/optim_*.pt"), [2], id="optimizer_half_saved"),
        drill(logged("metrics.jsonl", 0), [], id="first_rollouts"),
        drill(written("global_step_2/actor/model_*.pt"), [], id="first_save"),
        drill(logged("metrics.jsonl", 3), [2], id="rollouts"),
        drill(logged("trajectories.jsonl", 3), [2], id="update"),
        drill(written("global_step_4/ballast"), [2], id="save_begun"),
        drill(written("global_step_4/data.pt"), [2], id="shadow_before_commit"),
        drill(logged("metrics.jsonl", 4), None, id="logged_before_commit"),  # the commit may win the race
        drill(logged("groups.jsonl", 5), [2, 4], id="routed"),
        drill(written("global_step_6/ballast/state.json"), None, id="last_commit"),
    ],
)
def test_a_killed_run_resumes_to_the_same_routes_beta_and_weights(unbroken, tmp_path, has_come, left_whole):
    with Running(tmp_path, "aftersales_cpu", *REPEATABLE) as running:
        running.wait_until((running.run / "settings.json").exists)
        writers = running.actors("TaskRunner") + running.actors("WorkerDict")
        running.wait_until(lambda: has_come(running.run), every_s=0.01)
        running.kill(writers)
    assert left_whole in (None, whole_checkpoints(running.run))

    resumed = Launch(tmp_path, "aftersales_cpu", *REPEATABLE)
    assert [line["step"] for line in resumed.lines] == list(range(7)) and resumed.groups == unbroken.groups
    betas = [step["ballast/beta"] for step in resumed.steps]
    assert betas == [step["ballast/beta"] for step in unbroken.steps] and len(set(betas)) > 1
    for name in ("trajectories.jsonl", "global_step_6/actor/huggingface/model.safetensors"):
        assert (resumed.run / name).read_bytes() == (unbroken.run / name).read_bytes()
    assert len(list(resumed.run.glob("global_step_*"))) == len(whole_checkpoints(resumed.run))


def stop(folder, cause, *overrides, after=1, clean_within_s=20):
    """Stops a run, which must end soon, clean up and leave a whole checkpoint. Returns what it printed."""
    with Running(folder, "aftersales_cpu", *SAVING_EVERY_STEP, *overrides, cold=True) as running:
        running.wait_until(lambda: after in whole_checkpoints(running.run))
        running.processes()
        cause(running)
        assert running.launcher.wait(EXIT_WITHIN_S) != 0
        deadline = time.monotonic() + clean_within_s
        while running.processes() and time.monotonic() < deadline:
            time.sleep(0.5)
        assert running.processes() == []
    assert whole_checkpoints(running.run)
    return running.read_output()


def killing(actor):
    return lambda running: running.actors(actor)[0].kill()


def test_failing_episodes_are_counted_and_a_dead_worker_ends_the_run_cleanly(tmp_path):
    output = stop(tmp_path, killing("BundlingWorker"), *FLAKY, "actor_rollout_ref.rollout.n=8", after=4)
    assert "a rollout worker died" in output
    steps = steps_of(tmp_path / "run")[:4]
    groups = [group for group in read_lines(tmp_path / "run/groups.jsonl") if group["step"] <= 4]
    unscorable = sum(group["rewards"].count(None) for group in groups)
    assert sum(step["ballast/unscorable"] for step in steps) == unscorable > 0
    assert any(step.get("actor/grad_norm", 0) > 0 for step in steps)


@pytest.mark.drill
@pytest.mark.parametrize(
    ("actor", "says", "overrides"),
    [
        ("LocalServer", "a rollout engine died", ()),
        ("RewardLoopWorker", "a reward worker died", ("+variant=reward_function",)),
        ("SimpleStorageUnit", "the trajectory queue died", ()),
        ("WorkerDict", "ActorDiedError", ()),
    ],
)
def test_the_death_of_any_actor_ends_the_run_and_is_named(tmp_path, actor, says, overrides):
    assert says in stop(tmp_path, killing(actor), *overrides)


@pytest.mark.drill
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_behind(tmp_path, number):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on an ignored one
    send = os.killpg if number == signal.SIGINT else os.kill
    # After SIGKILL, Ray's two agents wait for their cluster to come back before they end.
    stop(tmp_path, lambda running: send(running.launcher.pid, number), clean_within_s=120)


@pytest.mark.drill
@pytest.mark.skipif("SMALL_DISK" not in os.environ, reason="set SMALL_DISK to a scratch mount of 64 to 256 MB")
def test_a_full_disk_is_named_and_the_run_resumes(tmp_path):
    disk = Path(os.environ["SMALL_DISK"])
    assert shutil.disk_usage(disk).total <= 256 << 20
    (tmp_path / "run").symlink_to(disk)

    def fill(_):
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - (3 << 20)))  # half a checkpoint is left

    assert "disk_full: the disk of" in stop(tmp_path, fill)
    (disk / "filler").unlink()
    resumed = Launch(tmp_path, "aftersales_cpu", *SAVING_EVERY_STEP, "trainer.total_training_steps=3")
    assert "Resuming from" in resumed.output and len(resumed.steps) == 3


def test_a_run_on_an_existing_adapter_resumes_and_keeps_its_secrets(tmp_path):
    start = AutoModelForCausalLM.from_pretrained(RECIPES / "aftersales/start_policy")
    adapter = get_peft_model(start, LoraConfig(r=4, lora_alpha=64, target_modules=["q_proj", "v_proj"]))
    adapter.save_pretrained(tmp_path / "adapter")
    overrides = (
        *SMALL,
        *FEW_TICKETS,
        f"actor_rollout_ref.model.lora_adapter_path={tmp_path / 'adapter'}",
        "actor_rollout_ref.model.lora_rank=4",
        "ballast.advantage.favour_hard=1",
        "+ballast.domain.options={password:${oc.env:DB_PASSWORD},url:'postgres://me:hunter2-in-url@db/shop'}",
        "+ballast.domain.options.server={command:[serve,'--token=hunter2-flag'],env:{GITHUB_TOKEN:hunter2-typed}}",
        "+ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN=${oc.env:DB_PASSWORD}",
        "+ray_kwargs.ray_init.runtime_env.env_vars.WANDB_API_KEY=hunter2-for-ray",
    )
    env = {"DB_PASSWORD": "hunter2-in-env"}
    legs = [
        Launch(tmp_path, "aftersales_cpu", *overrides, f"trainer.total_training_steps={n}", env=env) for n in (2, 3)
    ]
    run = legs[1].run
    assert "Resuming from" in legs[1].output and legs[1].lines[:3] == legs[0].lines
    assert whole_checkpoints(run) == [2, 3]

    assert not any("hunter2" in leg.output for leg in legs)
    assert [file for file in run.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()] == []
    assert (
        json.loads((run / "settings.json").read_text())["ballast"]["domain"]["options"]["password"]
        == "${oc.env:DB_PASSWORD}"
    )
    assert main(["route", str(run)]) == main(["report", str(run)]) == 0

    for group in read_lines(run / "trajectories.jsonl"):
        rewards = torch.tensor([rollout["verdict"]["reward"] for rollout in group["trajectories"]])
        successes = int((rewards > 0.89).sum())
        odds = (len(rewards) - successes) / successes if 0 < successes < len(rewards) else 1
        expected = odds * (rewards - rewards.mean()) / rewards.std()
        assert [rollout["advantage"] for rollout in group["trajectories"]] == pytest.approx(expected.tolist(), abs=1e-3)

    weights = torch.load(run / "global_step_3/actor/model_world_size_1_rank_0.pt", weights_only=False)
    base, low, high = (
        getattr(weight := weights[f"base_model.model.{QUERY}.{part}.weight"], "_local_tensor", weight)
        for part in ("base_layer", "lora_A.default", "lora_B.default")
    )
    merged = (
        AutoModelForCausalLM.from_pretrained(run / "global_step_3/actor/huggingface", dtype=torch.float32)
        .get_submodule(QUERY)
        .weight
    )
    assert high.any()
    torch.testing.assert_close(merged - base, 64 / 4 * high @ low, atol=1e-6, rtol=1e-3)


@pytest.fixture(scope="module")
def cluster():
    if not has_only_loopback():
        pytest.skip("a node looks up its route to the internet: run in a network namespace that has only loopback")
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Cluster()) as cluster:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        cluster.add_node()
        cluster.add_node()
        yield cluster


def submit(cluster, folder, *arguments, **env):
    command = [BIN / "ballast", "submit", "--address", cluster.address, "--json", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=900)


def test_a_job_with_the_users_files_trains_on_two_nodes_as_one_rank_does(cluster, unbroken, tmp_path):
    work = tmp_path / "work"
    work.mkdir()
    for name, text in {"mine.py": VERIFIER, "helper.py": "NAME = 'shipped'", "my_job.yaml": RECIPE}.items():
        (work / name).write_text(text)
    run = tmp_path / "run"
    overrides = (*REPEATABLE, f"trainer.default_local_dir={run}")  # as long, for the same learning rates
    done = submit(cluster, work, "--config-name", "my_job", *overrides)
    assert done.returncode == 0 and json.loads(done.stdout)["status"] == "SUCCEEDED", done.stderr[-6000:]
    assert done.stderr.count("The run is in") == 1
    assert whole_checkpoints(run) == [4, 6]
    assert len(list(run.glob("global_step_6/actor/model_world_size_2_rank_*.pt"))) == 2
    workers = Counter(actor["node_id"] for actor in cluster.actors() if "WorkerDict" in actor["class_name"])
    assert list(workers.values()) == [1, 1], cluster.actors()
    for spread, alone in zip(steps_of(run)[:2], unbroken.steps[:2], strict=True):
        assert spread["ballast/shipped"] == 1 and spread["training/rollout_probs_diff_max"] < 1e-4
        for name in ("actor/grad_norm", "actor/loss", "actor/entropy_loss", "ballast/kl", "ballast/reward"):
            assert spread[name] == pytest.approx(alone[name], rel=1e-3, abs=1e-7), name


def test_a_plain_job_whose_checkpoints_ray_would_delete_is_refused(cluster, tmp_path):
    entrypoint = ["python", "-m", "verl.trainer.main_ppo", "--config-name", "aftersales_cpu"]
    (tmp_path / "notes.txt").write_text("shipped")
    command = [BIN / "ray", "job", "submit", "--address", cluster.address, "--working-dir", tmp_path, "--", *entrypoint]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "inside the job's working directory, which Ray deletes" in done.stdout


def test_a_wrong_token_gets_one_line(cluster, tmp_path):
    done = submit(
        cluster, tmp_path, "--config-name", "aftersales", "trainer.default_local_dir=/run", RAY_AUTH_TOKEN="x"
    )
    assert done.returncode == 2 and "RAY_AUTH_TOKEN" in done.stderr and "Traceback" not in done.stderr


def test_a_node_that_cannot_import_the_plugin_is_named_with_the_cause(cluster, tmp_path):
    (tmp_path / "sortedcontainers.py").write_text("raise ImportError('broken on this node')")
    cluster.add_node(PYTHONPATH=str(tmp_path))
    work = tmp_path / "work"
    work.mkdir()
    done = submit(cluster, work, "--config-name", "aftersales_cpu", f"trainer.default_local_dir={tmp_path}/run")
    assert done.returncode == json.loads(done.stdout)["exit_code"] == 2, done.stderr[-6000:]
    (fault,) = {line for line in done.stderr.splitlines() if "cannot load Ballast" in line}
    assert "127.0.0.4" in fault and "broken on this node" in fault and "TaskRunner" not in done.stderr
