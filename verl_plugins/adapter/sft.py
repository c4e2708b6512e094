"""Fine-tunes a pretrained model on tokenised demonstrations, with verl's SFT trainer."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import hydra
import torch
from torch.utils.data import Dataset

from ..errors import BadInput
from ..files import write_whole
from ..settings import SftSettings
from ..warmstart.chats import Example

STDERR = 2  # the command's own stdout is its result


class TokenDataset(Dataset[dict[str, torch.Tensor]]):
    """The tokens of real episodes. verl's own data set would apply the chat template again, and differently."""

    def __init__(self, parquet_files: str, **_: Any) -> None:
        self._examples = [json.loads(line) for line in Path(parquet_files).read_text().splitlines()]

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        ids, mask = map(torch.tensor, self._examples[index])
        return {"input_ids": ids, "position_ids": torch.arange(len(ids)), "loss_mask": mask}


def fine_tune(base: str, examples: list[Example], config: Any, settings: SftSettings, out: Path) -> None:
    work = out / "work"
    write_whole(work / "examples.jsonl", (json.dumps(example) + "\n" for example in examples))
    model, on_cpu = config.actor_rollout_ref.model, config.trainer.device == "cpu"
    longest = max(len(ids) for ids, _ in examples)
    overrides = {
        "model.path": base,
        "model.external_lib": model.external_lib,
        "model.enable_gradient_checkpointing": model.enable_gradient_checkpointing,
        "+model.override_config.attn_implementation": model.override_config.get(
            "attn_implementation", "flash_attention_2"
        ),
        "engine.strategy": "fsdp2",
        "engine.use_torch_compile": not on_cpu,
        "optim.lr": settings.lr,
        "data.train_files": str(work / "examples.jsonl"),
        "data.custom_cls.path": f"pkg://{__name__}",
        "data.custom_cls.name": TokenDataset.__name__,
        "data.train_batch_size": settings.batch_size,
        "data.max_token_len_per_gpu": max(longest, config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu),
        "data.num_workers": 0,
        "checkpoint.save_contents": ["hf_model"],
        "trainer.total_epochs": settings.epochs,
        "trainer.seed": settings.seed,
        "trainer.logger": ["console"],
        "trainer.resume_mode": "disable",
        "trainer.device": config.trainer.device,
        "trainer.default_local_dir": str(work),
        "hydra.run.dir": str(work),
    }
    arguments = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in overrides.items()]
    in_process = ["-c", f"from {__name__} import run_on_cpu; run_on_cpu()"]
    command = in_process if on_cpu else _on_gpus(config.trainer.n_gpus_per_node)
    environment = one_cpu_rank() if on_cpu else None
    status = subprocess.run([sys.executable, *command, *arguments], env=environment, stdout=STDERR)
    if status.returncode:
        raise BadInput(f"verl's SFT trainer failed with exit status {status.returncode}; its output is above")
    for file in next(work.glob("global_step_*/huggingface")).iterdir():
        file.rename(out / file.name)
    shutil.rmtree(work)


def _on_gpus(count: int) -> list[str]:
    if torch.cuda.device_count() < count:
        raise BadInput(f"trainer.n_gpus_per_node={count}, but this machine has {torch.cuda.device_count()} GPUs")
    return [
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={count}",
        "-m",
        "verl.trainer.sft_trainer",
    ]


def one_cpu_rank() -> dict[str, str]:
    """The environment of a process that is the whole of a CPU job."""
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    return {**os.environ, **rank, "VERL_PLATFORM": "cpu"}


def run_on_cpu() -> None:
    """verl's SFT entry point always starts its own process group, with a back end that torch refuses on a CPU."""
    from verl.trainer import sft_trainer

    from .cpu.platform import join_group

    with hydra.initialize_config_dir(str(Path(sft_trainer.__file__).with_name("config")), version_base=None):
        config = hydra.compose("sft_trainer_engine", sys.argv[1:])
    join_group()
    sft_trainer.SFTTrainer(config).fit()
    torch.distributed.destroy_process_group()
