"""The cluster manifests name recipes that compose."""

import shlex
import subprocess
from pathlib import Path

import yaml

from verl_plugins.cli.recipe import load_recipe
from verl_plugins.preflight import check_config

FOLDER = Path(__file__).parents[1] / "scripts/cluster"


def composed(command):
    name, *overrides = shlex.split(command.split("--config-name")[1])
    config = load_recipe(name, overrides, with_verl=True).config
    assert check_config(config)[1] == [] and config.trainer.default_local_dir.startswith("/shared/")
    return config.trainer


def test_the_rayjob_asks_for_the_gpus_that_its_recipe_needs():
    spec = yaml.safe_load((FOLDER / "rayjob.yaml").read_text())["spec"]
    trainer, (workers,) = composed(spec["entrypoint"]), spec["rayClusterSpec"]["workerGroupSpecs"]
    gpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert (workers["replicas"], int(gpus)) == (trainer.nnodes, trainer.n_gpus_per_node)


def test_the_slurm_script_parses_and_its_example_composes():
    subprocess.run(["bash", "-n", FOLDER / "slurm.sh"], check=True)
    script = (FOLDER / "slurm.sh").read_text()
    assert f"#SBATCH --nodes={composed(script.splitlines()[1]).nnodes}" in script
