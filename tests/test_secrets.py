"""What a launch prints and saves. A real run is searched for its secrets in test_survival.py."""

import os
import pickle
import subprocess
import sys

import pytest
from omegaconf import OmegaConf
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig

from verl_plugins.cli.recipe import load_recipe
from verl_plugins.config import PACKAGE, plain
from verl_plugins.run import secrets
from verl_plugins.run.folder import LAUNCH_LOCK, LOCK, claim
from verl_plugins.run.urls import mask_urls
from verl_plugins.settings import Settings

PASSWORD, KEY = "hunter2-of-the-db", "sk-0123456789abcdef"
URL = f"http://127.0.0.1:9/v1?key={KEY}"
OVERRIDES = (
    "+ballast.domain.options.password=${oc.env:DB_PASSWORD}",
    "+ballast.domain.options.replicas=['host=db password=${ballast.domain.options.password}']",
    f"ballast.customer.url='{URL}'",
    "ballast.seed=${oc.env:SEED}",
    "+variant=reward_function",
)
# A Hydra job that dumps its config as verl's does, and fails, so that Hydra prints the command line too.
JOB = """
import pprint, hydra
from omegaconf import OmegaConf
from verl_plugins.config import register

@hydra.main(config_path=None, version_base=None)
def main(config):
    pprint.pprint(OmegaConf.to_container(config, resolve=True))
    raise RuntimeError(f"the password has {len(config.ballast.domain.options.password)} characters")

register()
main()
"""
RECIPE = """
defaults: [ballast, _self_]
hydra: {run: {dir: run}, callbacks: {ballast: {_target_: hydra.experimental.callback.Callback}}}
trainer: {default_local_dir: run, resume_mode: auto}
"""


def run_job(folder):
    (folder / "job.py").write_text(JOB)
    (folder / "job.yaml").write_text(RECIPE)
    command = [sys.executable, "job.py", "--config-dir", ".", "--config-name", "job", *OVERRIDES[:3]]
    return subprocess.run(
        command, cwd=folder, env=os.environ | {"DB_PASSWORD": PASSWORD}, capture_output=True, text=True
    )


def test_hydra_neither_prints_nor_saves_a_secret(tmp_path):
    done = run_job(tmp_path)
    assert f"has {len(PASSWORD)} characters" in done.stderr, done.stderr
    saved = {each.name: each.read_text() for each in (tmp_path / "run").rglob("*") if each.is_file()}
    for text in (done.stdout, done.stderr, saved["config.yaml"], saved["overrides.yaml"]):
        assert "${oc.env:DB_PASSWORD}" in text and "127.0.0.1:9/v1?***" in text
    assert not [text for text in (done.stdout, done.stderr, *saved.values()) if PASSWORD in text or KEY in text]


def test_a_refused_second_launch_leaves_the_live_runs_folder_alone(tmp_path):
    (run := tmp_path / "run").mkdir()
    for name in (LOCK, LAUNCH_LOCK, "job.log"):
        (run / name).touch()
    before = {each: each.stat().st_mtime_ns for each in (run, *run.rglob("*"))}
    with claim(run, name=LAUNCH_LOCK):
        done = run_job(tmp_path)
    assert done.returncode == 2 and "another run is writing" in done.stderr and "Traceback" not in done.stderr
    assert {each: each.stat().st_mtime_ns for each in (run, *run.rglob("*"))} == before


def test_the_trainer_gets_the_secrets_and_shows_settings_that_still_parse(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    monkeypatch.setenv("SEED", "7")
    config = load_recipe("aftersales_cpu", OVERRIDES, with_verl=True).config
    secrets.hide(config)
    config = pickle.loads(pickle.dumps(config))  # as it travels to verl's task runner
    printed = repr(OmegaConf.to_container(config, resolve=True))
    OmegaConf.resolve(config)
    places = secrets.reveal(config)
    shown = secrets.for_display(config, places)
    assert not [text for text in (printed, str(shown)) if PASSWORD in text or KEY in text]
    for section in (config.ballast, config.data.ballast, config.reward.custom_reward_function.reward_kwargs.ballast):
        settings = Settings.parse(plain(section))
        assert settings.domain.options == {"password": PASSWORD, "replicas": [f"host=db password={PASSWORD}"]}
        assert settings.customer.url == URL
    assert Settings.parse(shown["ballast"]).seed == 7


@pytest.mark.parametrize("kind", [None, HFModelConfig])
def test_verls_own_trainer_can_use_a_hidden_value(monkeypatch, kind):
    monkeypatch.setenv("MODEL", path := str(PACKAGE / "recipes/aftersales/start_policy"))
    overrides = [f"{key}=${{oc.env:MODEL}}" for key in ("actor_rollout_ref.model.path", "ballast.sft.base_model")]
    config = load_recipe("aftersales_cpu", [*overrides, "ballast.enable=false"], with_verl=True).config
    secrets.hide(config)
    OmegaConf.resolve(config)
    assert isinstance(config.actor_rollout_ref.model.path, secrets.Secret)
    assert omega_conf_to_dataclass(config.actor_rollout_ref.model, kind).path == path
    assert Settings.parse(plain(config.ballast)).sft.base_model == path


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("http://localhost:8000/v1", "http://localhost:8000/v1"),
        ("https://me:pw@example.com/v1", "https://***@example.com/v1"),
        ("https://example.com/v1?api-key=abc&x=1", "https://example.com/v1?***"),
        (f"https://example.com/{KEY}/v1", "https://example.com/***/v1"),
        ("postgres://me:p?w@db/shop", "postgres://***"),
        ("no answer from 'http://a:b@example.com' in 3 s", "no answer from 'http://***@example.com' in 3 s"),
    ],
)
def test_keys_in_urls(text, masked):
    assert mask_urls(text) == masked == mask_urls(masked)
