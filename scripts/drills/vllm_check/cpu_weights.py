"""Loads the trainer's weights into vLLM's CPU back end, which keeps each matrix only in a packed form."""

from typing import Any

from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightReceiver
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension


class CpuWeights(vLLMColocateWorkerExtension):
    def update_weights_from_ipc(self, use_shm: bool = False, **_: Any) -> None:
        weights: dict[str, Any] = {}

        def keep(bucket: list[tuple[str, Any]], is_last: bool) -> None:
            weights.update({name: tensor.clone() for name, tensor in bucket})  # the bucket's memory is reused

        BucketedWeightReceiver(self._get_zmq_handle(), self.device, use_shm).receive_weights(keep)
        self.model_runner.reload_weights(iter(weights.items()))
        output_layer = self.model_runner.get_model().lm_head  # when tied, the reload leaves its packed copy stale
        output_layer.quant_method.process_weights_after_loading(output_layer)
