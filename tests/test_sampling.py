import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from affect_loadtest.bench.gpu import DRAWS, count_same_draws
from affect_server.backend import sampling
from affect_server.backend.sampling import Draw, guess


@pytest.fixture(params=["a row at a time", "together"])
def sample(request):
    if request.param == "together":
        return lambda logits, *draw: sampling.sample_together(np, logits[None], [Draw(*draw)])[0]
    return lambda logits, *draw: sampling.sample(logits, Draw(*draw))


def test_a_batch_of_mixed_draws_gives_each_row_its_own_token():
    assert count_same_draws(np, 2000) == DRAWS


@pytest.mark.parametrize(
    ("spread", "temperature", "top_p", "top_k", "penalty"),
    [
        (4, 0.7, 0.9, 0, 1),
        (3, 2, 0.99, 0, 1),
        (2, 1, 1, 0, 1),
        (2, 1, 0.8, 20, 1),
        (3, 1, 1, 5, 1.5),
        (3, 1, 1e-6, 0, 1),
    ],
)
def test_draws_follow_the_distribution_that_transformers_computes(sample, spread, temperature, top_p, top_k, penalty):
    logits = (np.random.default_rng(0).normal(size=300) * spread).astype(np.float32)
    said = [int(logits.argmax()), int(logits.argmin())]
    warpers = [RepetitionPenaltyLogitsProcessor(float(penalty)), TemperatureLogitsWarper(float(temperature))]
    warpers += [TopKLogitsWarper(top_k or 300), TopPLogitsWarper(top_p)]
    expected = LogitsProcessorList(warpers)(torch.tensor([said]), torch.tensor(logits[None])).softmax(1)[0].numpy()

    count = 3000
    tokens = [sample(logits.copy(), (temperature, top_p, top_k, penalty), seed, said, []) for seed in range(count)]
    assert expected[tokens].min() > 0
    counts = np.bincount(tokens, minlength=300)
    assert (np.abs(counts - count * expected) <= 4 * np.sqrt(count * expected * (1 - expected)) + 2).all()


def test_the_nucleus_is_exactly_the_fewest_tokens_that_reach_top_p(sample):
    logits = np.log(np.array([0.05, 0.5, 0.15, 0.3], np.float32))
    for top_p, nucleus in [(0.49, {1}), (0.51, {1, 3}), (0.79, {1, 3}), (0.81, {1, 2, 3}), (0.96, {0, 1, 2, 3})]:
        assert {sample(logits.copy(), (1, top_p, 0, 1), seed, [], []) for seed in range(200)} == nucleus


def test_successive_tokens_of_one_seed_are_independent(sample):
    tokens = [sample(np.zeros(2, np.float32), (1, 1, 0, 1), 7, [0] * index, []) for index in range(4000)]
    assert np.bincount(2 * np.array(tokens[:-1]) + tokens[1:]) / 4000 == pytest.approx([0.25] * 4, abs=0.03)


def test_a_shortlist_that_holds_the_winner_draws_the_winner(sample):
    logits, shortlist = np.random.default_rng(0).normal(size=50).astype(np.float32), np.arange(0, 50, 2)
    winners = {seed: sample(logits.copy(), (1, 1, 0, 1), seed, [0] * 3, []) for seed in range(100)}
    listed = {seed: winner for seed, winner in winners.items() if winner in shortlist}
    assert len(listed) > 20
    assert {seed: guess(logits[shortlist], (1, 1, 0, 1), seed, 3, shortlist)[0] for seed in listed} == listed


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_rough_drafter_is_right_more_often_where_it_is_sure(sample, temperature):
    rng, knobs, right = np.random.default_rng(0), (temperature, 0.9, 0, 1), {True: [], False: []}
    for seed in range(1000):
        logits, error = rng.normal(0, [[2], [0.5]], (2, 50)).astype(np.float32)
        token, chance = guess(logits + error, knobs, seed, 0, np.arange(50))
        right[chance > 0.7].append(token == sample(logits, knobs, seed, [], []))
    assert np.mean(right[True]) > 0.75 > 0.65 > np.mean(right[False])


@pytest.mark.parametrize("temperature", [0, 1e-30, 0.01, 2])
@pytest.mark.parametrize(("top_p", "top_k"), [(1, 0), (0.9, 0), (1, 3), (1, 99)])
def test_a_banned_token_is_never_drawn(sample, temperature, top_p, top_k):
    logits = np.array([50, 1, 2, 50], np.float32)
    assert {sample(logits.copy(), (temperature, top_p, top_k, 1), seed, [], [0, 3]) for seed in range(50)} <= {1, 2}


def test_nan_logits_are_an_error(sample):
    with pytest.raises(ValueError, match="not finite"):
        sample(np.array([0, np.nan], np.float32), (1, 1, 0, 1), 0, [], [])
