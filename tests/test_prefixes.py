"""The CPU engine computes a shared prefix once, and gets what a plain pass over each sequence gets."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import ARCHITECTURES, small_model
from transformers import LlamaConfig, LlamaForCausalLM

from verl_plugins.adapter.cpu.prefixes import PrefixTree
from verl_plugins.adapter.local.engine import PACKED_ATTENTION
from verl_plugins.prefixes import passes, tree
from verl_plugins.prefixes.attention import use_tree_attention
from verl_plugins.prefixes.scoring import split_by_distinct_tokens

SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), min_size=1, max_size=6))
def test_logits_and_gradients_equal_those_of_separate_sequences(rows):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=3, num_key_value_heads=2, initializer_range=0.3, **SHAPE))
    plain = torch.cat([model(torch.tensor([row])).logits[0] for row in rows])

    tokens, places = [token for row in rows for token in row], [place for row in rows for place in range(len(row))]
    nodes = PrefixTree.of(tokens, [0, *itertools.accumulate(map(len, rows))])
    ids, positions = (torch.tensor([each])[:, nodes.token_of] for each in (tokens, places))
    model.set_attn_implementation(PACKED_ATTENTION)
    shared = model(ids, position_ids=positions, tree=nodes, use_cache=False).logits[0, nodes.node_of]

    assert ids.shape[1] == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    torch.testing.assert_close(shared, plain, atol=1e-4, rtol=1e-4)
    weights = torch.randn_like(plain)
    gradients = [torch.autograd.grad((each * weights).sum(), list(model.parameters())) for each in (shared, plain)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def plain_scores(model, row, mask):
    log_probs = (model(torch.tensor([row])).logits[0] / 0.7).log_softmax(-1)
    chosen = log_probs.gather(1, torch.tensor([*row[1:], 0])[:, None])[:, 0]
    scored = torch.tensor([0] * (len(row) - len(mask) - 1) + mask + [0])
    return torch.stack([chosen, -(log_probs.exp() * log_probs).sum(-1)]) * scored


def compare(model, rows, masks, most_tokens):
    """Log-probs with entropies, and gradients: shared, then plain."""
    plain = [plain_scores(model, row, mask) for row, mask in zip(rows, masks, strict=True)]
    weights = [torch.randn_like(each) for each in plain]
    gradients = torch.autograd.grad((torch.cat(plain, 1) * torch.cat(weights, 1)).sum(), list(model.parameters()))
    use_tree_attention(model)
    found, shared = {}, passes.SharedPasses(model, rows, masks, most_tokens)
    for part, scored in shared:
        with shared.autocast():
            logits = model(**scored.model_inputs(), use_cache=False).logits
        outputs = torch.stack(list(scored.outputs(logits, 0.7, entropy=True).values()))
        (outputs * torch.cat([weights[row] for row in part], 1)).sum().backward()
        found |= zip(part, outputs.split([len(rows[row]) for row in part], 1), strict=True)
    own = (
        torch.cat([found[row] for row in range(len(rows))], 1),
        torch.cat([p.grad.flatten() for p in model.parameters()]),
    )
    return own, (torch.cat(plain, 1), torch.cat([each.flatten() for each in gradients]))


RESPONSES = st.lists(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=1, max_size=7), min_size=1, max_size=6
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(ARCHITECTURES), RESPONSES, st.sampled_from([1, 8, 100]))
def test_micro_batches_on_one_trunk_give_the_plain_log_probs_and_gradients(architecture, responses, most_tokens):
    rows = [[5, 6, 7, 8, *(token for token, _ in response)] for response in responses]
    masks = [[scored for _, scored in response] for response in responses]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree, "BLOCK", 3)
        torch.testing.assert_close(*compare(small_model(architecture), rows, masks, most_tokens), atol=2e-3, rtol=2e-3)


def test_bfloat16_differs_by_rounding_only(monkeypatch):
    monkeypatch.setattr(passes, "compute_dtype", lambda *_: torch.bfloat16)
    rows = [[5, 6, 7, 8, first, second, 9, 4] for first in (1, 2) for second in (1, 2)]
    for own, plain in zip(*compare(small_model("llama"), rows, [[1] * 4] * 4, most_tokens=6), strict=True):
        assert 0 < (own - plain).norm() / plain.norm() < 0.05


def test_a_batch_costs_its_distinct_tokens_however_it_is_split():
    model, fed = small_model("llama"), []
    use_tree_attention(model)
    model.register_forward_pre_hook(lambda _, __, given: fed.append(given["input_ids"].numel()), with_kwargs=True)
    rows = [[5] * 50 + [ticket] * 5 + [episode] * 4 for episode in (1, 2) for ticket in (7, 8, 9)]
    for _, scored in passes.SharedPasses(model, rows, [[1] * 4] * 6, most_tokens=12):
        assert model(**scored.model_inputs(), use_cache=False).logits.shape[1] == 1 + 2 * 3
    assert fed == [50, 11, 11, 11]  # a row's last token predicts nothing


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=8), min_size=1, max_size=9),
    st.integers(1, 20),
    st.integers(1, 4),
)
def test_every_row_is_in_one_micro_batch_that_keeps_the_limit(rows, most, at_least):
    parts = split_by_distinct_tokens(rows, [[1]] * len(rows), most, at_least=at_least)
    assert sorted(row for part in parts for row in part) == list(range(len(rows)))
    assert all(parts) and len(parts) >= min(at_least, len(rows))
    for part in parts:
        assert (
            len(part) == 1 or len({tuple(rows[row][:end]) for row in part for end in range(1, len(rows[row]))}) <= most
        )
