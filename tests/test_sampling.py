"""The sampler draws what plain transformers would, however requests are batched, cached and drafted."""

import asyncio
import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import ARCHITECTURES, small_model
from transformers import LlamaConfig, LlamaForCausalLM

from verl_plugins.engine.sampling import Batcher, Decoder, Drafter, Request, draw_tokens, layout

STOP = frozenset({0, 1, 2})


@pytest.fixture
def model():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=20, num_key_value_heads=2, initializer_range=0.3, **shape))


def make_request(prompt, seed=0, max_tokens=40, stop=STOP, **params):
    return Request(prompt, max_tokens, stop, rng=random.Random(seed), **params)


def tokens_alone(model, request):
    Decoder(model).decode([request])
    return request.token_ids


def prefill_of(requests):
    return sum(request.prefill_tokens for request in requests)


def assert_plain_log_probs(model, request, tolerance=1e-4):
    logits = model(torch.tensor([request.prompt + request.token_ids])).logits[0, len(request.prompt) - 1 : -1]
    log_probs = (logits / request.temperature).log_softmax(-1)
    plain = log_probs.gather(1, torch.tensor(request.token_ids)[:, None])[:, 0]
    torch.testing.assert_close(torch.tensor(request.log_probs), plain, atol=tolerance, rtol=0)


def test_batched_turns_on_cached_keys_give_the_log_probs_of_a_plain_forward_pass(model):
    decoder = Decoder(model)
    prompts = [[5] * length for length in (1, 4, 9)]
    for turn in range(3):
        requests = [make_request(prompt, turn * 9 + row, temperature=0.7) for row, prompt in enumerate(prompts)]
        decoder.decode(requests)
        for request in requests:
            assert request.token_ids[-1] in STOP
            assert STOP.isdisjoint(request.token_ids[:-1])
            assert_plain_log_probs(model, request)
        assert prefill_of(requests) == 9  # the longest prompt; later, stop tokens and what was added
        prompts = [request.prompt + request.token_ids + [7] * (row + 1) for row, request in enumerate(requests)]


def test_a_seed_fixes_a_request_whatever_it_is_batched_with(model):
    among = make_request([5, 6], seed=3)
    Decoder(model).decode([make_request([9] * 7, seed=1), among, make_request([4], temperature=0)])
    assert among.token_ids == tokens_alone(model, make_request([5, 6], seed=3))


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.9}, [10 / 19, 6 / 19, 3 / 19, 0]),
        ({"top_k": 3, "top_p": 0.5}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [p**2 / 0.365 for p in (0.5, 0.3, 0.15, 0.05)]),
    ],
)
def test_tokens_follow_the_distribution_whose_log_probs_are_reported(params, expected):
    requests = [make_request([], seed, **params) for seed in range(4000)]
    tokens, log_probs = draw_tokens(torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(4000, 4), requests)
    counts = Counter(tokens.tolist())
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    torch.testing.assert_close(log_probs.exp(), torch.tensor(expected).float()[tokens])


def test_a_large_vocabulary_is_drawn_from_by_its_running_sum():
    logits = 4 * torch.randn(200, 3001, generator=torch.Generator().manual_seed(0))
    tokens, _ = draw_tokens(logits, [make_request([], seed) for seed in range(200)])
    draws = torch.tensor([[random.Random(seed).random()] for seed in range(200)], dtype=torch.float64)
    expected = torch.searchsorted(logits.double().softmax(-1).cumsum(-1), draws)
    assert tokens.tolist() == expected[:, 0].tolist()


def test_tokens_are_drawn_on_the_models_device():
    """A copy to the host, or a tensor that was left there, raises on the meta device."""
    requests = [make_request([], top_k=5, top_p=0.9), make_request([], temperature=0, logit_bias={3: -1.0})]
    tokens, log_probs = draw_tokens(torch.empty(2, 3001, dtype=torch.bfloat16, device="meta"), requests)
    assert tokens.is_meta and log_probs.is_meta
    assert tokens.shape == log_probs.shape == (2,)


def test_a_pause_cuts_a_generation_short_and_holds_the_next(model):
    batcher = Batcher(Decoder(model), max_batch=4)
    endless = make_request([5], max_tokens=10**6, stop=frozenset())
    held = make_request([6])

    async def scenario():
        running = asyncio.create_task(batcher.generate(endless))
        while not endless.token_ids:
            await asyncio.sleep(0.01)
        await batcher.pause()
        await running
        waiting = asyncio.create_task(batcher.generate(held))
        await asyncio.sleep(0.1)
        assert not endless.finished and not held.token_ids
        batcher.resume()
        await waiting
        assert held.finished

    asyncio.run(scenario())


def test_siblings_share_their_prefill_and_each_draws_what_it_would_alone(model):
    siblings = [make_request([5, 6, 7], seed, temperature=0.3) for seed in range(12)]
    Decoder(model).decode(siblings)
    assert prefill_of(siblings) == 3
    assert len({tuple(sibling.token_ids) for sibling in siblings}) > 1
    for seed, sibling in enumerate(siblings):
        assert sibling.token_ids == tokens_alone(model, make_request([5, 6, 7], seed, temperature=0.3))


@settings(max_examples=15)
@given(
    st.sampled_from(ARCHITECTURES),
    st.lists(st.lists(st.integers(3, 4), min_size=1, max_size=9), min_size=1, max_size=5),
    st.sampled_from([0, 12_000, None]),
)
def test_drafts_and_a_full_cache_change_no_token(architecture, prompts, cache_bytes):
    model = small_model(architecture)
    decoder = Decoder(model, cache_bytes)
    decoder.drafter = Drafter()
    params = {"max_tokens": 12, "temperature": 0.2}
    for _ in range(3):
        requests = [make_request(prompt, seed, **params) for seed, prompt in enumerate(prompts)]
        decoder.decode(requests)
        for seed, request in enumerate(requests):
            assert request.token_ids == tokens_alone(model, make_request(request.prompt, seed, **params))
            assert_plain_log_probs(model, request, tolerance=1e-3)
        prompts = [request.prompt + request.token_ids + [7] for request in requests]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_long_paths_that_attend_together_give_the_log_probs_of_a_plain_forward_pass(architecture, monkeypatch):
    """As with the turns of logged conversations, one prompt is the start of the next."""
    model = small_model(architecture)
    decoder = Decoder(model)
    decoder.drafter = Drafter()
    monkeypatch.setattr(layout, "LONG_PATH_BYTES", 6 * decoder.cache.layer_bytes)
    monkeypatch.setattr(layout, "MAX_QUERIES", 7)
    rng = random.Random(0)
    conversations = [[3, 4, 3, *rng.choices(range(3, 6), k=17)] for _ in range(2)]
    prompts = [conversation[:length] for conversation in conversations for length in (2, 9, 20)]
    requests = [make_request(prompt, seed, max_tokens=8) for prompt in prompts for seed in range(3)]
    decoder.decode(requests)
    for request in requests:
        assert_plain_log_probs(model, request)


def test_a_turn_that_was_seen_before_takes_few_passes(model):
    decoder = Decoder(model)
    decoder.drafter = Drafter()
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    for _ in range(3):
        passes.clear()
        decoder.cache.clear()
        decoder.decode([make_request([5, 6, 7], max_tokens=20, stop=frozenset(), temperature=0)])
    assert len(passes) <= 4


def test_a_long_shared_prompt_is_computed_and_kept_once(model):
    rng = random.Random(0)
    shared = [rng.randrange(3, 20) for _ in range(600)]
    requests = [make_request([*shared, 3 + row, 3], row, max_tokens=3) for row in range(16)]
    decoder = Decoder(model, cache_bytes=700 * 256)  # room for one copy
    decoder.decode(requests)
    assert prefill_of(requests) == 600 + 16 * 2
    assert decoder.cache.capacity == 700
    for request in requests[::5]:
        assert_plain_log_probs(model, request)
