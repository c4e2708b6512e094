"""The real-model demo's stages, and that they resume."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from demo_real import BAR, BASELINES, ENOUGH, RECIPE, Demo, Policy
from rich.console import Console
from safetensors.torch import load_file

from harness.experiment import METER
from harness.stages import Stage, StageFailed, run_stages
from verl_plugins.cli.main import main
from verl_plugins.run.checkpoints import TRACKER
from verl_plugins.trainer.config import PACKAGE
from verl_plugins.trainer.recipe import load_recipe
from verl_plugins.trainer.sft import UNFINISHED


def test_a_finished_stage_is_skipped_and_a_failed_one_is_run_again(tmp_path):
    def stage(name, code):
        code = f"import sys; open({str(tmp_path / 'ran')!r}, 'a').write({name!r}); print('[1]'); {code}"
        return Stage(name, [sys.executable, "-c", code], tmp_path / f"{name}.json", 1.0, BAR.format("Epoch"))

    first, broken = stage("a", ""), stage("b", "sys.exit('Epoch 1/1:  25%|#  | 2/8 [00:01] no room')")
    with pytest.raises(StageFailed, match="no room"):
        run_stages([first, broken], Console())
    assert not broken.is_done and broken.share_done() == 0.25
    run_stages([first, stage("b", "")], Console())
    assert (tmp_path / "ran").read_text() == "abb" and json.loads(broken.result.read_text()) == [1]


def test_a_stage_is_ended_once_it_has_had_enough(tmp_path):
    noted = tmp_path / "pid"
    code = f"import os, time; open({str(noted)!r}, 'w').write(str(os.getpid())); time.sleep(600)"
    stage = Stage("endless", [sys.executable, "-c", code], tmp_path / "done.txt", 1.0, "", measure=noted.exists)
    run_stages([stage], Console())
    assert stage.is_done and not psutil.pid_exists(int(noted.read_text()))


def trained(folder, generated, saved):
    """Leaves a run that generated so many tokens in each step, and last saved at step `saved`."""
    (folder / f"global_step_{saved}" / "actor").mkdir(parents=True)
    (folder / TRACKER).write_text(str(saved))
    rows = [{"step": step, "generated": tokens} for step, tokens in enumerate(generated, start=1)]
    (folder / METER).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("arm", BASELINES)
def test_a_baseline_trains_until_it_has_saved_after_as_many_tokens_as_ballast_with_its_seed(tmp_path, arm):
    demo, baseline = Demo([f"trainer.default_local_dir={tmp_path}/run"]), Policy(arm, 1)
    trained(demo.folder(Policy("ballast")), [10], saved=1)
    trained(demo.folder(Policy("ballast", 1)), [300, 700], saved=2)
    stage = demo.training(baseline)
    assert stage.share_done() == 0
    trained(demo.folder(baseline), [400, 400, 400], saved=2)
    assert stage.share_done() == pytest.approx(0.8 / ENOUGH)
    trained(demo.folder(baseline), [400, 400, 400], saved=3)
    assert stage.share_done() == 1


@pytest.mark.parametrize(("arm", "log"), [("ballast", "metrics.jsonl"), ("grpo", "launch_000.jsonl")])
def test_a_curve_is_read_from_either_trainers_log(tmp_path, arm, log):
    demo, policy = Demo([f"trainer.default_local_dir={tmp_path}/run"]), Policy(arm)
    trained(demo.folder(policy), [7], saved=1)
    (demo.folder(policy) / log).write_text(json.dumps({"step": 1, "data": {"timing_s/step": 2}}) + "\n")
    assert demo.curve(policy) == [{"step": 1, "tokens": 7, "seconds": 2}]


def test_every_arm_has_the_same_start_seed_rate_and_passes_over_a_group(tmp_path):
    demo, alike = Demo([f"trainer.default_local_dir={tmp_path}/run"]), set()
    for arm in ("ballast", *BASELINES):
        command = demo.training(Policy(arm, 2)).command
        recipe = load_recipe(RECIPE, command[command.index(RECIPE) + 1 :], with_verl=True)
        section, settings = recipe.config.actor_rollout_ref, recipe.settings
        passes = section.actor.ppo_epochs * (1 + settings.enable * settings.router.reuse_steps)
        alike.add((section.model.path, settings.seed, section.actor.optim.lr, section.actor.entropy_coeff, passes))
    assert alike == {(f"{tmp_path}/run_sft", 2, 3e-5, 0, 3)}


@pytest.mark.training
def test_fine_tuning_that_is_killed_goes_on_from_its_last_save(tmp_path, capfd):
    base, out = PACKAGE / "recipes/aftersales/start_policy", tmp_path / "m"
    arguments = ["sft", "--recipe", "aftersales_cpu", "--out", str(out), f"ballast.sft.base_model={base}"]
    arguments += ["ballast.sft.tickets=24", "ballast.sft.batch_size=1", "ballast.sft.epochs=2", "ballast.sft.lr=1e-5"]
    with subprocess.Popen([sys.executable, "-m", "verl_plugins.cli", *arguments], start_new_session=True) as process:
        while not (out / UNFINISHED / "global_step_24").exists():
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
    assert main([*arguments, "ballast.sft.seed=1"]) == 2 and "other data or settings" in capfd.readouterr().err
    assert main(arguments) == 0 and not (out / UNFINISHED).exists()
    output = capfd.readouterr().err
    assert "step:12 - " not in output and "step:96 - " in output
    before, after = (load_file(folder / "model.safetensors") for folder in (base, out))
    assert not all(torch.equal(before[name].float(), after[name]) for name in before)
