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
        logits, pasts, row_of = self._prefill(requests)
        cache, attention_mask = self._batched(pasts)
        while True:
            choose_tokens(logits[row_of], requests)
            placed = list(zip(row_of, requests, strict=True))
            stopped = {row: request for row, request in placed if request.token_ids[-1] in request.stop_ids}
            for request, past in zip(stopped.values(), _unbatched(cache, attention_mask, stopped), strict=True):
                self.turns.add(request.prompt + request.token_ids[:-1], past)
            # Siblings share a row of the batch for as long as they draw the same tokens.
            branches: dict[tuple[int, int], int] = {}
            requests = [request for request in requests if not request.finished]
            row_of = [
                branches.setdefault((row, request.token_ids[-1]), len(branches))
                for row, request in placed
                if not request.finished
            ]
            if not requests or interrupted():
                return
            if (rows := [row for row, _ in branches]) != list(range(len(attention_mask))):
                cache.batch_select_indices(attention_mask.new_tensor(rows))
                attention_mask = attention_mask[rows]
            logits, attention_mask = self._forward([[token] for _, token in branches], cache, attention_mask)

    def _prefill(self, requests: list[Request]) -> tuple[Tensor, list[Tensor], list[int]]:
        """Logits, keys and values of each distinct prompt, and each request's row among them.

        A prompt runs beside others with about as many new tokens, so that little is padding.
        """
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
            results = zip(logits, _unbatched(cache, mask, range(len(rows))), strict=True)
            done.update(zip((tuple(request.prompt) for request, _ in rows), results, strict=True))
        row_of = {prompt: row for row, prompt in enumerate(distinct)}
        last_logits, pasts = zip(*map(done.__getitem__, distinct), strict=True)
        return torch.stack(last_logits), list(pasts), [row_of[tuple(request.prompt)] for request in requests]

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
