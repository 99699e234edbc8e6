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

from affect_server.backend.sampling import sample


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
def test_draws_follow_the_distribution_that_transformers_computes(spread, temperature, top_p, top_k, penalty):
    logits = (np.random.default_rng(0).normal(size=300) * spread).astype(np.float32)
    said = [int(logits.argmax()), int(logits.argmin())]
    warpers = [RepetitionPenaltyLogitsProcessor(float(penalty)), TemperatureLogitsWarper(float(temperature))]
    warpers += [TopKLogitsWarper(top_k or 300), TopPLogitsWarper(top_p)]
    expected = LogitsProcessorList(warpers)(torch.tensor([said]), torch.tensor(logits[None])).softmax(1)[0].numpy()

    draws = (np.arange(2000) + 0.5) / 2000
    tokens = [sample(logits.copy(), (temperature, top_p, top_k, penalty, 1, draw), said, []) for draw in draws]
    assert expected[tokens].min() > 0
    assert np.bincount(tokens, minlength=300) / len(draws) == pytest.approx(expected, abs=1 / len(draws))


@pytest.mark.parametrize("temperature", [0, 1e-30, 0.01, 2])
@pytest.mark.parametrize("draw", [0, 1 - 2**-24])
@pytest.mark.parametrize(("top_p", "top_k"), [(1, 0), (0.9, 0), (1, 3), (1, 99)])
def test_a_reply_that_may_not_end_never_gets_an_end_token(temperature, draw, top_p, top_k):
    logits = np.array([50, 1, 2, 50], np.float32)
    assert sample(logits, (temperature, top_p, top_k, 1, 0, draw), [], [0, 3]) in (1, 2)


def test_nan_logits_are_an_error():
    with pytest.raises(ValueError, match="not finite"):
        sample(np.array([0, np.nan], np.float32), (1, 1, 0, 1, 1, 0.5), [], [])
