"""Decodes a batch of requests, reusing the keys and values of earlier turns and of siblings."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .request import Request, choose_tokens

SHORT_PREFILL = 7  # up to this many tokens, padding costs less than another pass


class TurnCache:
    """Keys and values, as [layers, 2, heads, tokens, head size], of sequences that a next turn may continue."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: OrderedDict[tuple[int, ...], Tensor] = OrderedDict()
        self._max_bytes, self._bytes = max_bytes, 0

    def longest_prefix(self, request: Request) -> Tensor | None:
        # An entry always ends just before a stop token, so only those places need a look-up.
        ends = [index for index, token in enumerate(request.prompt) if token in request.stop_ids]
        found = (self._entries.get(tuple(request.prompt[:end])) for end in reversed(ends))
        return next((entry for entry in found if entry is not None), None)

    def add(self, tokens: list[int], keys_values: Tensor) -> None:
        if self._entries.setdefault(tuple(tokens), keys_values) is keys_values:
            self._bytes += keys_values.nbytes
        while self._bytes > self._max_bytes:
            self._bytes -= self._entries.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0


class Decoder:
    def __init__(self, model: Any, cache_bytes: int = 256 << 20) -> None:
        self.model = model.eval()
        self.turns = TurnCache(cache_bytes)
        self.prefill_tokens = 0

    @torch.inference_mode()
    def decode(self, requests: list[Request], interrupted: Callable[[], bool] = lambda: False) -> None:
        """Extend each request until it is finished, or until `interrupted()`."""
        logits, pasts = self._prefill(requests)
        cache, attention_mask = self._batched(pasts)
        while True:
            choose_tokens(logits, requests)
            stopped = [row for row, request in enumerate(requests) if request.token_ids[-1] in request.stop_ids]
            for row, past in zip(stopped, _unbatched(cache, attention_mask, stopped), strict=True):
                self.turns.add(requests[row].prompt + requests[row].token_ids[:-1], past)
            live = [row for row, request in enumerate(requests) if not request.finished]
            if not live or interrupted():
                return
            if len(live) < len(requests):
                rows = torch.tensor(live, device=attention_mask.device)
                cache.batch_select_indices(rows)
                requests, attention_mask = [requests[row] for row in live], attention_mask[rows]
            logits, attention_mask = self._forward([each.token_ids[-1:] for each in requests], cache, attention_mask)

    def _prefill(self, requests: list[Request]) -> tuple[Tensor, list[Tensor]]:
        """Each distinct prompt once, beside others with about as many new tokens, so that little is padding."""
        distinct = {tuple(request.prompt): request for request in requests}
        alike: defaultdict[int, list[tuple[Request, Tensor | None]]] = defaultdict(list)
        for request in distinct.values():
            past = self.turns.longest_prefix(request)
            request.prefill_tokens = len(request.prompt) - (0 if past is None else past.shape[3])
            self.prefill_tokens += request.prefill_tokens
            alike[max(request.prefill_tokens, SHORT_PREFILL).bit_length()].append((request, past))
        done: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}
        for rows in alike.values():
            cache, mask = self._batched([past for _, past in rows])
            logits, mask = self._forward([each.prompt[-each.prefill_tokens :] for each, _ in rows], cache, mask)
            for (request, _), *results in zip(rows, logits, _unbatched(cache, mask, range(len(rows))), strict=True):
                done[tuple(request.prompt)] = (results[0], results[1])
        found = [done[tuple(request.prompt)] for request in requests]
        return torch.stack([logits for logits, _ in found]), [past for _, past in found]

    def _forward(self, fresh: list[list[int]], cache: Any, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """The last logits and the new mask. Each row is [padding, cached tokens, padding, new tokens]."""
        width = max(map(len, fresh))
        input_ids = attention_mask.new_tensor([[0] * (width - len(tokens)) + tokens for tokens in fresh])
        attention_mask = torch.cat([attention_mask, _right_aligned(list(map(len, fresh))).to(attention_mask)], 1)
        output = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=(attention_mask.cumsum(1) - 1).clamp(min=0)[:, -width:],
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return output.logits[:, -1], attention_mask

    def _batched(self, pasts: Sequence[Tensor | None]) -> tuple[Any, Tensor]:
        lengths = [0 if past is None else past.shape[3] for past in pasts]
        cache, width = DynamicCache(), max(lengths)
        if width:
            example = next(past for past in pasts if past is not None)
            layers, _, heads, _, head_size = example.shape
            batch = example.new_zeros(layers, 2, len(pasts), heads, width, head_size)
            for row, past in enumerate(pasts):
                if past is not None:
                    batch[:, :, row, :, width - past.shape[3] :] = past
            for layer, (keys, values) in enumerate(batch):
                cache.update(keys, values, layer)
        return cache, _right_aligned(lengths).to(self.model.device)


def _right_aligned(lengths: list[int]) -> Tensor:
    return (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()


def _unbatched(cache: Any, attention_mask: Tensor, rows: Iterable[int]) -> Iterator[Tensor]:
    for row in rows:
        both = torch.stack([part[row] for layer in cache.layers for part in (layer.keys, layer.values)])
        yield both.index_select(2, attention_mask[row].nonzero()[:, 0]).unflatten(0, (-1, 2))
