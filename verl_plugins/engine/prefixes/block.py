"""Masked attention for a few hundred queries, by whichever kernel is fastest."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from verl_plugins.engine.prefixes.attention import Layer

MAX_KEPT_KEYS = 4096  # past this, attention weights are too large to keep for the backward pass
# cuDNN's kernel is left out: it makes a new plan for every shape, and hardly two blocks are alike.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Block:
    """Tokens that attend together, and the keys that they see."""

    keys: Tensor  # the numbers of those that any of its queries can see
    hidden: Tensor  # [queries, last keys]: all of them see the keys before those
    key_depths: Tensor
    query_depths: Tensor  # [queries, 1]
    _biases: dict[tuple[int | None, torch.dtype], Tensor] = field(default_factory=dict)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """Attends with a query that is already scaled. Keys and values are [keys, key heads, size]."""
        key = key.transpose(0, 1)
        value = value.transpose(0, 1)
        # On a CPU, torch's fused kernel is a third as fast in bfloat16 as two matrix products.
        is_cpu_bfloat16 = query.is_cpu and query.dtype == torch.bfloat16
        products_are_faster = is_cpu_bfloat16 and key.shape[1] <= MAX_KEPT_KEYS
        if products_are_faster or layer.softcap or layer.sinks is not None:
            return self._attend_by_products(query, key, value, layer)
        return self._attend_fused(query, key, value, layer)

    def _attend_by_products(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        hidden = self._whole_mask(layer.window) if layer.window else self.hidden
        scores = (query.flatten(1, 2) @ key.mT).unflatten(1, query.shape[1:3])
        weights = layer.weights(scores, hidden)
        return (weights.flatten(1, 2) @ value).unflatten(1, query.shape[1:3])

    def _attend_fused(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        heads_per_key_head = query.shape[2]
        key = key[:, None].expand(-1, heads_per_key_head, -1, -1)
        value = value[:, None].expand(-1, heads_per_key_head, -1, -1)
        bias = self._bias(layer.window, query.dtype)
        with sdpa_kernel(KERNELS):
            output = functional.scaled_dot_product_attention(query.transpose(1, 2), key, value, bias, scale=1.0)
        return output.transpose(1, 2)

    def _bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Returns the mask as numbers. Given booleans, torch would keep such a copy for every layer."""
        if (window, dtype) not in self._biases:
            hidden = self._whole_mask(window)
            zeros = torch.zeros_like(hidden, dtype=dtype)
            self._biases[window, dtype] = zeros.masked_fill_(hidden, -torch.inf)
        return self._biases[window, dtype]

    def _whole_mask(self, window: int | None) -> Tensor:
        """Returns [queries, keys], which is true where a key is hidden."""
        seen_by_all = len(self.keys) - self.hidden.shape[1]
        hidden = functional.pad(self.hidden, (seen_by_all, 0))
        if not window:
            return hidden
        return hidden | (self.query_depths - self.key_depths >= window)
