import itertools
import math
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch

import toy
from ffscil.backbones.loading import CPU
from ffscil.federation.checkpoint import Checkpoint
from ffscil.studies import run as trials
from ffscil.studies.one_round.data import Classes, Pools
from ffscil.studies.one_round.learners import (
    Episode,
    adapt,
    certainty,
    clipped_and_noised,
    dequantised,
    predict,
    quantised,
    ridge_fit,
    shift_discount,
)
from ffscil.studies.one_round.report import energy, law_slope
from ffscil.studies.one_round.settings import METHODS, OneRoundSettings, law
from ffscil.studies.one_round.study import OneRound, probability_scores
from ffscil.studies.run import Trial
from tex import check_report

STUDY = OneRound("one-round")
DEFAULTS = STUDY.description["defaults"] | STUDY.description["datasets"]["synthetic"]
TINY = {"rounds": 4, "clients": 4, "clients_per_round": 2, "test_episodes": 1}


def run(seed=0, pools=None, folder=None, **changes):
    trial = Trial(Path(folder or tempfile.mkdtemp()), seed, CPU)
    return STUDY.measure(trial, OneRoundSettings(**DEFAULTS | changes), pools), trial.checkpoint


def pools():
    centres = torch.eye(6, 16)[:, None]
    return Pools(*(centres + 0.1 * torch.randn(6, 8, 16) for _ in range(4)), np.arange(6) // 3)


def test_ridge_and_weights_by_hand():
    coefficients, inverse = ridge_fit(torch.tensor([[1.0, 0], [0, 2]]), torch.tensor([[4.0], [5]]), 1.0)
    assert coefficients.flatten().tolist() == pytest.approx([2, 2])
    assert certainty(inverse, "trace") == pytest.approx(1 / 0.7)
    assert certainty(inverse, "determinant") == pytest.approx(10**0.5)
    assert shift_discount(torch.tensor(2.0), 1.5) == 0.25
    assert energy(1e9, 1e6, 1e-6) == pytest.approx(1.1)


def test_adaptation_by_hand():
    # The prompt makes psi = (1, 1). w_g explains 1 of the target 5, so a = 4 / (1 + 1).
    state = {"fixed/lift": torch.eye(2), "prompt": torch.tensor([0.0, 1]), "head": torch.tensor([[0.0], [1]])}
    state["basis"] = torch.tensor([[1.0], [0]])
    coefficients, covariance = adapt(state, Episode(torch.tensor([[1.0, 0]]), torch.tensor([[5.0]]), None, None), 1.0)
    assert (coefficients.item(), covariance.item()) == (2, 4)
    assert predict(state, coefficients, torch.tensor([[3.0, 1]])).item() == 8


def test_calibration_scores_by_hand():
    scores = probability_scores(torch.tensor([[0.75, 0.25], [0.75, 0.25]]).log(), torch.tensor([0, 1]))
    assert [scores[key] for key in ("nll", "brier", "ece")] == pytest.approx([-math.log(0.1875) / 2, 0.625, 0.25])


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_quantisation_is_packed_close_and_unbiased(bits):
    vector = torch.randn(13)
    packed, scale = quantised(vector, bits)
    assert packed.dtype == torch.uint8 and len(packed) == math.ceil(13 * bits / 8)
    draws = torch.stack([dequantised(*quantised(vector, bits), bits, 13) for _ in range(400)])
    step = 2 * scale / (2**bits - 1)
    assert (draws - vector).abs().max() <= step * 1.001 and (draws.mean(0) - vector).abs().max() < 0.12 * step


def test_clipping_and_noise():
    assert clipped_and_noised(torch.tensor([3.0, 4]), 1, 0).tolist() == pytest.approx([0.6, 0.8])
    assert clipped_and_noised(torch.tensor([3.0, 4]), 9, 0).tolist() == [3, 4]
    assert clipped_and_noised(torch.zeros(10_000), 2, 3).norm() == pytest.approx(6, rel=0.05)


def test_excess_risk_follows_the_law():
    points = [(case["true_rank"] / case["shots"], run(**case, test_episodes=1)[0]["mean"]) for case in law()]
    assert law_slope(points) == pytest.approx(1, abs=0.15)


def test_uncertainty_weights_beat_uniform_ones_when_clients_differ():
    def risk(weighting):
        return fmean(run(seed, weighting=weighting, shift="unequal", rounds=40)[0]["mean"] for seed in (0, 1))

    assert max(risk("trace"), risk("determinant")) < risk("uniform")


def test_coefficients_cost_r_plus_one_values_and_cannot_move_the_basis():
    (few, checkpoint), (full, other) = run(method="coefficients"), run()
    assert {exchange.bytes_up for exchange in checkpoint.manifest.history.exchanges} == {8 * 4 * (4 + 1)}
    assert {exchange.bytes_up for exchange in other.manifest.history.exchanges} == {8 * 4 * (32 + 32 * 4 + 16 + 1)}
    head, basis = (checkpoint.state()[name] for name in ("head", "basis"))
    torch.testing.assert_close(basis @ basis.T @ head, head)
    assert few["span"] < 0.3 < 0.9 < full["span"]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_classifies(method):
    figures, _ = run(pools=pools(), method=method, shift="domain", **TINY | {"rounds": 10}, rank=8, rate=0.06)
    assert figures["mean"] > 80


@pytest.mark.parametrize("purpose", ["train", "validation", "test"])
def test_no_query_is_in_its_support(purpose):
    episode = Classes(OneRoundSettings(**DEFAULTS), 0, pools(), CPU.device).episode(0, 0, purpose)
    assert torch.cdist(episode.support, episode.query).min() > 0.01


def test_a_killed_run_resumes_to_the_same_figures(tmp_path, monkeypatch):
    unbroken, commit, calls = run(**TINY, bits=4), Checkpoint.commit, itertools.count(1)

    def dying_commit(self, *arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        commit(self, *arguments)

    monkeypatch.setattr(trials, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(Checkpoint, "commit", dying_commit)
    with pytest.raises(KeyboardInterrupt):
        run(folder=tmp_path, **TINY, bits=4)
    figures, checkpoint = run(folder=tmp_path, **TINY, bits=4)
    assert figures == unbroken[0] and checkpoint.manifest == unbroken[1].manifest and next(calls) == 7


def test_sweep_and_report(cli, tmp_path):
    words = ["one-round", "--profile", "demo", "--results", tmp_path, *toy.flags(TINY)]
    assert cli("report", *words)[0] == 2
    assert cli("sweep", *words, "--methods", "reptile")[0] == 0
    assert cli("sweep", *words, "--dry-run")[1].count("done") == 3
    code, shown, _ = cli("report", *words, "--out", tmp_path / "out")
    assert code == 0 and "runs are missing" in shown
    assert cli("sweep", *words)[0] == cli("report", *words, "--out", tmp_path / "out")[0] == 0
    check_report(tmp_path / "out", "synthetic_law", "synthetic_law_plot")
    for mistake, cause in [
        ("rnak=2", "Did you mean 'rank'"),
        ("bits=3", "bits is 3"),
        ("rank=99", "width must"),
        ("noise=1", "Set clip too"),
    ]:
        code, _, said = cli("sweep", *words, "--set", mistake)
        assert code == 2 and cause in said
