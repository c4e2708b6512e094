"""The CPU engine computes a shared prefix once, and gets what a plain pass over each sequence gets."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig, LlamaForCausalLM

from verl_plugins.adapter.cpu.engine import PACKED_ATTENTION
from verl_plugins.adapter.cpu.prefixes import PrefixTree

SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), min_size=1, max_size=6))
def test_logits_and_gradients_equal_those_of_separate_sequences(rows):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=3, num_key_value_heads=2, initializer_range=0.3, **SHAPE))
    plain = torch.cat([model(torch.tensor([row])).logits[0] for row in rows])

    tokens, places = [token for row in rows for token in row], [place for row in rows for place in range(len(row))]
    tree = PrefixTree.of(tokens, [0, *itertools.accumulate(map(len, rows))])
    ids, positions = (torch.tensor([each])[:, tree.token_of] for each in (tokens, places))
    model.set_attn_implementation(PACKED_ATTENTION)
    shared = model(ids, position_ids=positions, tree=tree, use_cache=False).logits[0, tree.node_of]

    assert ids.shape[1] == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    torch.testing.assert_close(shared, plain, atol=1e-4, rtol=1e-4)
    weights = torch.randn_like(plain)
    gradients = [torch.autograd.grad((each * weights).sum(), list(model.parameters())) for each in (shared, plain)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
