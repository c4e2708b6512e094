"""Scoring and training passes that compute once each prefix that rows share, on any torch device.

`SharedPasses` cuts a batch into micro-batches. Each is a `ScoredRows`, which lays its rows out as a
`PrefixTree`, and a model attends by that tree inside `tree_attention_on`.
"""

from verl_plugins.engine.prefixes.attention import Layer, tree_attention_on
from verl_plugins.engine.prefixes.block import Block
from verl_plugins.engine.prefixes.passes import (
    SharedPasses,
    count_tokens,
    heaviest_micro_batch,
    split_by_distinct_tokens,
)
from verl_plugins.engine.prefixes.scoring import ScoredRows
from verl_plugins.engine.prefixes.support import (
    compute_dtype,
    is_small,
    require_support,
    why_no_tree_attention,
    why_unsupported,
)
from verl_plugins.engine.prefixes.tree import PrefixTree, shared_length

__all__ = [
    "Block",
    "Layer",
    "PrefixTree",
    "ScoredRows",
    "SharedPasses",
    "compute_dtype",
    "count_tokens",
    "heaviest_micro_batch",
    "is_small",
    "require_support",
    "shared_length",
    "split_by_distinct_tokens",
    "tree_attention_on",
    "why_no_tree_attention",
    "why_unsupported",
]
