"""A routed batch on verl's balancer, cut as verl's dispatch, mini-batch iterator and micro-batcher cut it."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from verl.utils import tensordict_utils as tu
from verl.workers.engine.utils import prepare_micro_batches

from verl_plugins.trainer.layout import Pass, Row, deal, padded_size
from verl_plugins.trainer.passes import CRITIC_UPDATE, REFERENCE, UPDATE, plan_passes, size_options
from verl_plugins.trainer.recipe import load_recipe

ACTOR = "actor_rollout_ref.actor"


def make_rows(groups, size, prompt=10, longest=99, seed=0):
    rng = random.Random(seed)
    return [Row(str(group), prompt + rng.randint(1, longest), prompt) for group in range(groups) for _ in range(size)]


def job(*overrides):
    fixed = (f"{ACTOR}.use_dynamic_bsz=false", f"{ACTOR}.ppo_micro_batch_size_per_gpu=8")
    fixed += tuple(f"actor_rollout_ref.{name}.log_prob_micro_batch_size_per_gpu=32" for name in ("rollout", "ref"))
    return load_recipe("aftersales", [*fixed, *overrides], with_verl=True).config


def cut(order, ranks, options):
    """By mini-batch and rank, the places that a worker gets."""
    by_rank = []
    for part in torch.tensor(order).chunk(ranks):
        size = options.get("mini_batch_size", len(order)) // ranks
        mini_batches = list(tu.make_iterator(tu.get_tensordict({"place": part}), size, epochs=1))
        for mini_batch in mini_batches:
            tu.assign_non_tensor(mini_batch, use_dynamic_bsz=False, **options)
            prepare_micro_batches(mini_batch)  # it refuses sizes that do not divide
        by_rank.append([mini_batch["place"].tolist() for mini_batch in mini_batches])
    return list(zip(*by_rank, strict=True))


def real_rows(config, rows, groups, ranks, shares_prefixes=False):
    """For each pass, by mini-batch and rank."""
    passes = plan_passes(config, ranks, groups, len(rows))
    size = padded_size(len(rows), passes[UPDATE], list(passes.values()))
    order = deal(rows, size, ranks["actor"], max(cut.mini_batches for cut in passes.values()), shares_prefixes)
    counts = {}
    for method, options in size_options(passes, size).items():
        mini_batches = cut(order, passes[method].ranks, options)
        counts[method] = [[sum(place < len(rows) for place in cell) for cell in cells] for cells in mini_batches]
    return size, counts


@pytest.mark.parametrize("shares_prefixes", [False, True])
def test_96_rows_on_8_ranks_need_no_padding(shares_prefixes):
    size, counts = real_rows(job(), make_rows(96, 1), 96, {"actor": 8, "ref": 8}, shares_prefixes)
    assert size == 96 and counts[UPDATE] == [[4] * 8] * 3 and counts[REFERENCE] == [[12] * 8]


def test_with_ulysses_and_one_rollout_a_group_a_step_keeps_its_16_updates():
    config = job(f"{ACTOR}.ppo_mini_batch_size=16", f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=4")
    size, counts = real_rows(config, make_rows(255, 1), 255, {"actor": 2, "ref": 8})
    assert size == 256 and sorted(map(sum, counts[UPDATE])) == [15] + [16] * 15


def test_a_critic_keeps_its_own_number_of_updates():
    critic = ("+baseline=ppo", "critic.ppo_mini_batch_size=16", "critic.ppo_micro_batch_size_per_gpu=8")
    _, counts = real_rows(job(*critic), make_rows(61, 4), 61, {"actor": 4, "critic": 4})
    assert list(map(sum, counts[UPDATE])) == [122] * 2 and list(map(sum, counts[CRITIC_UPDATE])) == [61] * 4


def test_a_virtual_pipeline_gets_whole_rounds_of_micro_batches():
    update = Pass(ranks=2, micro_batch=4, mini_batches=3, pipeline=4)
    size = padded_size(100, update)
    assert size < 150 and size // (2 * 3 * update.micro_batch_for(size)) % 4 == 0


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 8), st.integers(1, 4), st.integers(0, 9), st.booleans())
def test_real_rows_are_even_over_mini_batches_and_ranks(groups, group_size, ranks, updates, micro, shares_prefixes):
    rows = make_rows(groups, group_size, prompt=500)
    updates = min(updates, len(rows))
    update = Pass(ranks, micro or None, updates)
    size = padded_size(len(rows), update)
    order = deal(rows, size, ranks, updates, shares_prefixes)
    assert sorted(order) == list(range(size))
    counts = (torch.tensor(order).view(ranks, updates, -1) < len(rows)).sum(2)
    assert counts.sum(0).max() - counts.sum(0).min() <= 1 and (counts.amax(0) - counts.amin(0)).max() <= 1
    cell, micro_size = size // (ranks * updates), update.micro_batch_for(size)
    assert cell - counts.max() < (cell // micro_size if micro else 1)  # under one padding row to a micro-batch


def test_groups_with_a_long_prompt_stay_on_one_rank_and_the_ranks_stay_level():
    rows = make_rows(16, 4, prompt=500)
    by_rank = torch.tensor(deal(rows, 64, 4, 1, shares_prefixes=True)).view(4, -1).tolist()
    assert [len({rows[place].group for place in places}) for places in by_rank] == [4] * 4
    tokens = [sum(rows[place].length for place in places) for places in by_rank]
    assert max(tokens) < 1.05 * min(tokens)


def test_rows_that_share_next_to_nothing_keep_verls_balance():
    rows = make_rows(64, 8, prompt=50, longest=8000)
    assert deal(rows, 512, 64, 1, shares_prefixes=True) == deal(rows, 512, 64, 1)


@given(st.integers(2, 300), st.sampled_from([1, 2, 3, 8]), st.randoms(use_true_random=False))
def test_a_batch_without_its_needless_rows_is_still_cut_evenly(rows, ranks, rng):
    reference = Pass(ranks, micro_batch=rng.choice([None, 1, 4, 32]))
    keys = [str(place) for place in range(padded_size(rows, reference))]
    needless = set(rng.sample(keys, rng.randrange(len(keys))))
    options = size_options({REFERENCE: reference}, len(keys))[REFERENCE]
    micro_batch = options.get("micro_batch_size_per_gpu", 1)

    kept = reference.without(keys, needless)
    assert set(keys) - needless <= set(kept) and len(needless & set(kept)) < ranks * micro_batch
    (cells,) = cut(list(map(int, kept)), ranks, {"micro_batch_size_per_gpu": micro_batch})
    assert [len(cell) for cell in cells] == [len(kept) // ranks] * ranks
