"""verl exports a LoRA policy under PEFT's names, which `from_pretrained` would take for missing weights."""

import copy
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

PREFIX = "base_model.model."
INDEX = "model.safetensors.index.json"
_ADAPTERS_OWN = re.compile(r"\.default(\.|$)")
_WRAPPER = re.compile(r"\.(base_layer|original_module)(?=\.)")


def merge_adapter(folder: Path, scale: float, load: Callable[..., PreTrainedModel] | None = None) -> None:
    """For the plain adapter that verl makes, whose layers and rank can be read off its weights."""
    ranks = {name: len(weight) for name, weight in _read_adapter(folder).items() if ".lora_A." in name}
    targets, rank = [name.removeprefix(PREFIX).partition(".lora_A.")[0] for name in ranks], max(ranks.values())
    config = LoraConfig(r=rank, lora_alpha=scale * rank, target_modules=targets)
    merge_with_peft(folder, config, load or AutoModelForCausalLM.from_pretrained)


def has_adapter(folder: Path) -> bool:
    return bool(_read_adapter(folder))


def merge_with_peft(folder: Path, peft_config: PeftConfig, load: Callable[..., PreTrainedModel]) -> None:
    """An adapter from elsewhere may have its own alphas, rsLoRA, DoRA or whole layers of its own.

    `load` is the model's `from_pretrained`.
    """
    adapter, peft_config = _read_adapter(folder), copy.deepcopy(peft_config)
    peft_config.init_lora_weights = True  # PiSSA and its like would change the base weights a second time
    dtype = _rewrite_base(folder)
    model = get_peft_model(load(folder, dtype=dtype), peft_config)
    if unknown := model.load_state_dict(adapter, strict=False).unexpected_keys:
        raise ValueError(f"{folder} has adapter weights that the adapter's config does not explain: {unknown[0]}")
    with tempfile.TemporaryDirectory(dir=folder) as merged:  # the model may still be mapped from the old files
        model.merge_and_unload().save_pretrained(merged)
        for old in (*folder.glob("*.safetensors"), *folder.glob(INDEX)):
            old.unlink()
        for new in Path(merged).iterdir():
            new.replace(folder / new.name)


def _read_adapter(folder: Path) -> dict[str, Tensor]:
    readers = [safe_open(shard, "pt") for shard in folder.glob("*.safetensors")]
    return {name: each.get_tensor(name) for each in readers for name in filter(_ADAPTERS_OWN.search, each.keys())}


def _rewrite_base(folder: Path) -> torch.dtype:
    """Leaves the adapter out, and gives the other weights their plain names. Returns their dtype."""
    placed: dict[str, str] = {}
    dtypes = []
    for shard in sorted(folder.glob("*.safetensors")):
        reader = safe_open(shard, "pt")
        weights = {
            _WRAPPER.sub("", name.removeprefix(PREFIX)): reader.get_tensor(name)
            for name in reader.keys()  # noqa: SIM118
            if not _ADAPTERS_OWN.search(name)
        }
        save_file(weights, shard.with_suffix(".merged"), {"format": "pt"})
        shard.with_suffix(".merged").replace(shard)
        placed |= dict.fromkeys(weights, shard.name)
        dtypes += [weight.dtype for weight in weights.values()]
    if (index := folder / INDEX).exists():
        index.write_text(json.dumps({**json.loads(index.read_text()), "weight_map": placed}))
    return max(set(dtypes), key=dtypes.count)
