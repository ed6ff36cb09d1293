"""The core's means and schedules."""

import pytest
import torch

from ffscil.maths import cosine, fed_avg, mean_of, mean_of_vectors, total_of

MESSAGES = [
    {"x": torch.tensor([1.0, 8.0]), "n": torch.tensor(3.0)},
    {"x": torch.tensor([5.0, 0.0]), "n": torch.tensor(1.0)},
]


def test_the_means_by_hand():
    vectors = [message["x"] for message in MESSAGES]
    assert total_of(MESSAGES, "x").tolist() == [6, 8]
    assert mean_of(MESSAGES, "x").tolist() == fed_avg(MESSAGES)["x"].tolist() == [3, 4]
    assert mean_of(MESSAGES, "x", "n").tolist() == fed_avg(MESSAGES, weight="n")["x"].tolist() == [2, 6]
    assert mean_of_vectors(vectors, torch.tensor([3.0, 1.0])).tolist() == [2, 6]


def test_cosine_decay_by_hand():
    assert [cosine(step, 6) for step in (0, 2, 3, 6)] == pytest.approx([1, 0.75, 0.5, 0])
    assert cosine(0.5) == pytest.approx(0.5)
