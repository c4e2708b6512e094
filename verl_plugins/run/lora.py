"""verl exports a LoRA policy under PEFT's names, which `from_pretrained` would take for missing weights."""

import copy
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

PREFIX = "base_model.model."
INDEX = "model.safetensors.index.json"
_ADAPTERS_OWN = re.compile(r"\.default(\.|$)")
_WRAPPER = re.compile(r"\.(base_layer|original_module)(?=\.)")


def merge_adapter(folder: Path, scale: float) -> None:
    """For the plain adapter that verl makes: rewrites each W as W + scale x BA, and builds no model."""
    adapter = _read_adapter(folder)

    def merged(name: str, weight: Tensor) -> Tensor:
        low, high = (name.replace("base_layer", f"lora_{part}.default") for part in "AB")
        if not (name.endswith("base_layer.weight") and low in adapter):
            return weight
        return (weight.float() + scale * adapter[high].float() @ adapter[low].float()).to(weight.dtype)

    _rewrite_base(folder, merged)


def merge_with_peft(folder: Path, peft_config: Any, load: Callable[..., Any]) -> None:
    """For an adapter from elsewhere, which may have its own alphas, rsLoRA, DoRA or whole layers of its own.

    `load` is the model's `from_pretrained`.
    """
    from peft import get_peft_model

    adapter, peft_config = _read_adapter(folder), copy.deepcopy(peft_config)
    peft_config.init_lora_weights = True  # PiSSA and its like would change the base weights a second time
    dtype = _rewrite_base(folder, lambda _, weight: weight)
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


def _rewrite_base(folder: Path, change: Callable[[str, Tensor], Tensor]) -> Any:
    """Leaves the adapter out, and gives the other weights their plain names. Returns their dtype."""
    placed: dict[str, str] = {}
    dtypes = []
    for shard in sorted(folder.glob("*.safetensors")):
        reader = safe_open(shard, "pt")
        weights = {
            _WRAPPER.sub("", name.removeprefix(PREFIX)): change(name, reader.get_tensor(name))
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
