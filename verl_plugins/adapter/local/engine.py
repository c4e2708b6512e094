"""verl's FSDP engines on CPUs: unsharded on one rank, FSDP2 over gloo on more.

Loaded through `model.external_lib`.
"""

import contextlib
import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import AutoModelForTokenClassification, PreTrainedModel
from verl.utils import tensordict_utils as tu
from verl.utils.fsdp_utils import apply_fsdp2
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine.utils import detach_tree, postprocess_batch_func

from ...errors import BadInput
from ...prefixes.attention import TREE_ATTENTION, use_tree_attention
from ...prefixes.passes import SharedPasses
from ...prefixes.scoring import ScoredRows

PACKED_ATTENTION = TREE_ATTENTION  # its earlier name
MAX_THREADS = 8


@EngineRegistry.register(model_type="language_model", backend=["fsdp", "fsdp2"], device="cpu")
class CpuEngine(FSDPEngineWithLMHead):
    """Trains and scores a policy at a cost that follows a batch's distinct tokens."""

    def _build_fsdp_module(self, module: PreTrainedModel) -> PreTrainedModel:
        ranks = torch.distributed.get_world_size()
        if not self.use_remove_padding or (ranks > 1 and hasattr(module, "peft_config")):
            raise BadInput("the CPU engine needs model.use_remove_padding=true, and with LoRA one rank")
        torch.set_num_threads(min(max(len(os.sched_getaffinity(0)) // ranks, 1), MAX_THREADS))  # Ray gives an actor one
        use_tree_attention(module)
        if ranks > 1 and not self.engine_config.forward_only:
            apply_fsdp2(module, {"mesh": self.device_mesh}, self.engine_config)
        return module

    def to(self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        """There is nowhere to offload to, and verl's way of doing it collects garbage every time."""

    def forward_backward_batch(
        self, data: TensorDict, loss_function: Callable[..., Any] | None, forward_only: bool = False
    ) -> dict[str, object]:
        """As verl's, but a micro-batch's limit counts distinct tokens, and rows that begin alike stay together."""
        group, ranks = self.get_data_parallel_group(), self.get_data_parallel_size()
        rows, masks = ([row.tolist() for row in data[name].unbind()] for name in ("input_ids", "loss_mask"))
        if tu.get_non_tensor_data(data, "use_dynamic_bsz", True):
            most = data["max_token_len_per_gpu"]
        else:
            most = data["micro_batch_size_per_gpu"] * max(map(len, rows))
        passes = SharedPasses(self.module, rows, masks, most, share_trunk=ranks == 1)
        tokens, parts = data["loss_mask"].sum(), torch.tensor(len(passes.parts))
        torch.distributed.all_reduce(tokens, group=group)
        torch.distributed.all_reduce(parts, torch.distributed.ReduceOp.MAX, group=group)
        passes.split(at_least=int(parts))
        tu.assign_non_tensor(data, sp_size=1, dp_size=ranks, batch_num_tokens=tokens.item(), use_dynamic_bsz=True)
        keeps_output = forward_only or tu.get_non_tensor_data(data, "return_model_output", False)
        results: list[dict[str, Any]] = []
        with torch.no_grad() if forward_only else contextlib.nullcontext():
            for part, scored in passes:
                micro_batch = tu.index_select_tensor_dict(data, part)
                with passes.autocast():
                    flat = self._outputs(scored, micro_batch)
                offsets = micro_batch["input_ids"].offsets()
                output = {name: torch.nested.nested_tensor_from_jagged(each, offsets) for name, each in flat.items()}
                loss, metrics = torch.tensor(1.0), {}
                if loss_function:
                    loss, metrics = loss_function(model_output=output, data=micro_batch, dp_group=group)
                if not forward_only:
                    loss.backward()
                kept = {"model_output": detach_tree(output)} if keeps_output else {}
                results.append({"loss": loss.item(), "metrics": metrics, **kept})
        results[-1]["metrics"]["distinct_tokens"] = passes.tokens
        return postprocess_batch_func(results, passes.parts, data)

    def _outputs(self, scored: ScoredRows, micro_batch: TensorDict) -> dict[str, Tensor]:
        logits = self.module(**scored.model_inputs(), use_cache=False).logits
        entropy = tu.get_non_tensor_data(micro_batch, "calculate_entropy", False)
        return scored.outputs(logits, float(micro_batch["temperature"]) or 1.0, entropy)

    def get_per_tensor_param(self, *_: object, **__: object) -> tuple[list[tuple[str, Tensor]], None]:
        """The rollout engine serves plain weights, so an adapter is merged into a copy."""
        module = copy.deepcopy(self.module).merge_and_unload() if hasattr(self.module, "peft_config") else self.module
        weights = module.state_dict().items()
        return [(name, each.full_tensor() if isinstance(each, DTensor) else each) for name, each in weights], None


@EngineRegistry.register(model_type="value_model", backend=["fsdp", "fsdp2"], device="cpu")
class CpuValueEngine(CpuEngine):
    """The same for a critic."""

    def _outputs(self, scored: ScoredRows, micro_batch: TensorDict) -> dict[str, Tensor]:
        return {"values": scored.values(self.module(**scored.model_inputs(), use_cache=False).logits)}

    def _build_module(self) -> PreTrainedModel:
        """verl's loader insists on flash-attn."""
        config = self.model_config.hf_config
        config.num_labels, config.classifier_dropout = 1, 0.0
        return AutoModelForTokenClassification.from_pretrained(
            self.model_config.local_path, config=config, dtype=torch.float32
        )
