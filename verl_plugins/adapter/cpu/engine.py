"""verl's FSDP engines on CPUs, in float32: unsharded on one rank, FSDP2 over gloo on more.

Loaded through `model.external_lib`.
"""

import copy
import os
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import AttentionInterface, AutoModelForTokenClassification
from verl.utils import tensordict_utils as tu
from verl.utils.fsdp_utils import apply_fsdp2
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithValueHead

from ...errors import BadInput
from .prefixes import PrefixTree

PACKED_ATTENTION = "ballast_packed"
MAX_THREADS = 8


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *,
    position_ids: Tensor,
    scaling: float,
    tree: PrefixTree | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Causal attention within each sequence of a packed row: what flash-attn does on a GPU, so nothing is padded."""
    if tree is None:
        starts, length = (position_ids[0] == 0).nonzero()[:, 0].tolist(), query.shape[2]
        tree = PrefixTree.of(list(range(length)), [*starts, length])  # no two tokens alike, so nothing is shared
    return tree.attend(query, key, value, scaling), None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)


@EngineRegistry.register(model_type="language_model", backend=["fsdp", "fsdp2"], device="cpu")
class CpuEngine(FSDPEngineWithLMHead):
    def _build_fsdp_module(self, module: Any) -> Any:
        ranks = torch.distributed.get_world_size()
        if not self.use_remove_padding or (ranks > 1 and hasattr(module, "peft_config")):
            raise BadInput("the CPU engine needs model.use_remove_padding=true, and with LoRA one rank")
        torch.set_num_threads(min(max(len(os.sched_getaffinity(0)) // ranks, 1), MAX_THREADS))  # Ray gives an actor one
        self._autocast_dtype = torch.float32
        module.set_attn_implementation(PACKED_ATTENTION)
        if ranks > 1 and not self.engine_config.forward_only:
            apply_fsdp2(module, {"mesh": self.device_mesh}, self.engine_config)
        return module

    def to(self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        """There is nowhere to offload to, and verl's way of doing it collects garbage every time."""

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, output_args = super().prepare_model_inputs(micro_batch)
        tree = PrefixTree.of(inputs["input_ids"][0].tolist(), micro_batch["input_ids"].offsets().tolist())
        nodes = {name: inputs[name][:, tree.token_of] for name in ("input_ids", "position_ids")}
        return inputs | nodes | {"tree": tree}, output_args | {"tree": tree}

    def prepare_model_outputs(self, output: Any, output_args: Any, micro_batch: Any, logits_processor_func: Any) -> Any:
        """verl's fallback for machines without flash-attn loops over tokens in Python."""
        tree = output_args["tree"]
        log_probs = (output.logits[0] / output_args["temperature_rmpad"][tree.token_of, None]).log_softmax(-1)
        chosen = tree.node_of * log_probs.shape[1] + output_args["input_ids_rmpad_rolled"]
        values = {"log_probs": log_probs.flatten().index_select(0, chosen)}
        if tu.get_non_tensor_data(micro_batch, "calculate_entropy", False):
            values["entropy"] = -(log_probs.exp() * log_probs).sum(-1).index_select(0, tree.node_of)
        offsets = micro_batch["input_ids"].offsets()
        return {name: torch.nested.nested_tensor_from_jagged(each, offsets) for name, each in values.items()}

    def get_per_tensor_param(self, *_: Any, **__: Any) -> tuple[Any, None]:
        """The rollout engine serves plain weights, so an adapter is merged into a copy."""
        module = copy.deepcopy(self.module).merge_and_unload() if hasattr(self.module, "peft_config") else self.module
        weights = module.state_dict().items()
        return [(name, each.full_tensor() if isinstance(each, DTensor) else each) for name, each in weights], None


@EngineRegistry.register(model_type="value_model", backend=["fsdp", "fsdp2"], device="cpu")
class CpuValueEngine(CpuEngine):
    def prepare_model_outputs(self, output: Any, output_args: Any, micro_batch: Any, logits_processor_func: Any) -> Any:
        output.logits = output.logits.index_select(1, output_args["tree"].node_of)
        return FSDPEngineWithValueHead.prepare_model_outputs(self, output, output_args, micro_batch, None)

    def _build_module(self) -> Any:
        """verl's loader insists on flash-attn."""
        config = self.model_config.hf_config
        config.num_labels, config.classifier_dropout = 1, 0.0
        return AutoModelForTokenClassification.from_pretrained(
            self.model_config.local_path, config=config, dtype=torch.float32
        )
