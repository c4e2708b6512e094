"""Checks on the machine that launches a run."""

from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec

import torch
from omegaconf import DictConfig

SUPPORTED_VERL = "0.9.1"


def version_faults() -> Iterator[str]:
    if (found := version("verl")).partition("+")[0] != SUPPORTED_VERL:
        yield f"verl {found} is not supported: pip install verl=={SUPPORTED_VERL}"


def hardware_faults(config: DictConfig) -> Iterator[str]:
    """For a run on this machine alone."""
    trainer, section = config.trainer, config.actor_rollout_ref
    if trainer.nnodes > 1:
        yield f"trainer.nnodes={trainer.nnodes} needs a Ray cluster: use `ballast submit`, or set RAY_ADDRESS"
    if trainer.device != "cuda" or (torch.accelerator.is_available() and not torch.cuda.is_available()):
        return  # verl moves to other accelerators by itself
    if not (found := torch.cuda.device_count()):
        yield "this recipe needs a GPU and torch finds none: use a _cpu recipe, or `ballast submit` it to a cluster"
        return
    if found < trainer.n_gpus_per_node:
        fix = "add +gpus=one_lora" if found == 1 else f"set trainer.n_gpus_per_node={found}"
        yield f"trainer.n_gpus_per_node={trainer.n_gpus_per_node}, and this machine has {found}: {fix}"
    if section.rollout.name == "vllm" and not find_spec("vllm"):
        yield "vLLM is not installed: install Ballast with its gpu extra"
    attention = section.model.override_config.get("attn_implementation", "flash_attention_2")
    if section.actor.strategy.startswith("fsdp") and attention == "flash_attention_2" and not find_spec("flash_attn"):
        yield "flash-attn is not installed: pip install flash-attn==2.8.3 --no-build-isolation"
