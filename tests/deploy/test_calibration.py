"""Calibrated confidences and the answer `unknown`."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import toy
from ffscil.deploy import calibration_run
from ffscil.deploy.calibration import CALIBRATION_FILE, read_calibration, why_uncalibrated
from ffscil.deploy.calibration_fitting import Labelled, calibrated
from ffscil.deploy.calibration_run import execute_and_calibrate
from ffscil.deploy.confidence import (
    calibration_error,
    class_weights,
    left_out_likeness,
    lowest_share,
    pooled,
    probabilities,
)
from ffscil.errors import UserError
from ffscil.methods.fed_ncm import FedNCM
from ffscil.plan import plan_run
from ffscil.runs.record import read_record

WIDTH = 64


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def clouds(random, centres, count):
    labels = np.repeat(np.arange(len(centres)), count)
    return Labelled(unit(centres[labels] + 1.2 * random.normal(size=(len(labels), WIDTH)) / WIDTH**0.5), labels)


def no_scores(classes):
    return Labelled(np.empty((0, classes)), np.empty(0, int))


def test_likeness_divides_by_the_cosine_within_a_class():
    features, labels = np.array([[1, 0, 0], [0.6, 0.8, 0], [0, 0, 1.0]]), np.array([0, 0, 1])
    means, counts = pooled(np.zeros((2, 3)), np.zeros(2, int), features, labels)
    np.testing.assert_allclose(class_weights(means, counts), np.array([[0.8, 0.4, 0], [0, 0, 1]]) / 0.6)
    np.testing.assert_allclose(left_out_likeness(means, counts, features, labels), [1, 1])


@pytest.mark.parametrize("shots", [3, 5, 30])
def test_the_asked_share_of_new_images_is_rejected_with_any_number_of_shots(shots):
    random, rejected, others = np.random.default_rng(shots), [], []
    for _ in range(15):
        centres = unit(random.normal(size=(12, WIDTH)))
        calibration = calibrated(clouds(random, centres[:10], shots), no_scores(10))
        fresh = clouds(random, centres[:10], 50).values
        rejected.append([calibration.is_unknown(fresh, share).mean() for share in (0.05, 0.2)])
        others.append(calibration.is_unknown(clouds(random, centres[10:], 50).values).mean())
    assert np.mean(rejected, 0) == pytest.approx([0.05, 0.2], rel=0.5)
    assert np.mean(others) > 0.7


@pytest.mark.parametrize("count", [6, 19, 100])
def test_the_bound_holds_for_few_values(count):
    samples = np.random.default_rng(0).normal(size=(2000, count + 1))
    below = [sample[0] < lowest_share(sample[1:], 0.05) for sample in samples]
    assert 0.035 < np.mean(below) < 0.085


def test_a_later_class_is_covered_as_if_it_had_been_there():
    random = np.random.default_rng(0)
    every = clouds(random, unit(random.normal(size=(4, WIDTH))), 5)
    earlier = calibrated(every.where(every.labels < 3), no_scores(3))
    later, at_once = calibrated(every.where(every.labels == 3), no_scores(4), earlier), calibrated(every, no_scores(4))
    np.testing.assert_allclose(later.weights(), at_once.weights(), atol=1e-4)
    assert len(later.held_out) == 20 and later.threshold() == pytest.approx(at_once.threshold(), abs=0.05)


def test_copies_of_an_image_count_once():
    random = np.random.default_rng(0)
    once = clouds(random, unit(random.normal(size=(3, WIDTH))), 4)
    assert calibrated(once.where(np.tile(np.arange(12), 3)), no_scores(3)) == calibrated(once, no_scores(3))
    assert calibrated(once.where(np.array([0, 0, 4, 4, 8])), no_scores(3)) is None


@pytest.mark.parametrize("scale", [0.01, 1, 40])
def test_the_temperature_undoes_the_scale_of_true_logits(scale):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(2000, 4))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    calibration = calibrated(clouds(random, np.eye(WIDTH)[:4], 2), Labelled(scale * logits, labels))
    assert calibration.temperature == pytest.approx(scale, rel=0.12)
    assert calibration_error(calibration.confidences(scale * logits), labels) < 0.03


def test_a_few_right_answers_do_not_make_it_certain():
    random = np.random.default_rng(0)
    calibration = calibrated(clouds(random, np.eye(WIDTH)[:2], 2), Labelled(np.tile([1.0, 0], (8, 1)), np.zeros(8)))
    assert calibration.confidences(np.array([[1.0, 0]]))[0, 0] == pytest.approx(0.9, abs=0.01)
    with pytest.raises(UserError, match="between 0 and 1"):
        calibration.threshold(5)


def test_the_measures_by_hand():
    confidences = np.array([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [0.35, 0.65]])
    assert calibration_error(confidences, np.array([0, 1, 1, 1])) == pytest.approx((0.45 + 0.35) / 2)
    assert probabilities(np.array([[0, -np.inf, 0], [-np.inf] * 3]), 2).tolist() == [[0.5, 0, 0.5], [0, 0, 0]]
    values = np.random.default_rng(0).integers(0, 5, 30)
    expected = roc_auc_score(np.arange(30) < 10, values)
    assert calibration_run.area_under_roc(values[:10], values[10:]) == pytest.approx(expected)


@pytest.fixture(scope="module")
def finished(lab):
    return execute_and_calibrate(lab.prepare("fed-ncm"))


def test_it_changes_nothing_that_a_run_measures(lab, finished):
    plain = lab.trace("fed-ncm").directory
    assert finished.name == plain.name and toy.outcome(finished) == toy.outcome(plain)
    calibration = read_calibration(finished)
    assert calibration.counts == [8] * 8 and len(calibration.held_out) == 64 and not calibration.trained_on
    assert calibration.evaluation.images == 40 and calibration.evaluation.roc_auc > 0.9


def test_test_images_choose_nothing(lab, finished):
    run = lab.prepare("fed-ncm")
    test = run.dataset.test
    relabelled = replace(test, labels=np.where(test.labels < 0, test.labels, 7 - test.labels))
    other = read_calibration(execute_and_calibrate(replace(run, dataset=replace(run.dataset, test=relabelled))))
    assert other.evaluation.calibration_error > 0.5
    assert other.model_dump(exclude={"evaluation"}) == read_calibration(finished).model_dump(exclude={"evaluation"})


def test_a_run_that_is_killed_while_it_calibrates_ends_alike(lab, finished, monkeypatch):
    def killed(*_):
        raise toy.Killed

    run = lab.prepare("fed-ncm")
    with monkeypatch.context() as patch, pytest.raises(toy.Killed):
        patch.setattr(calibration_run, "write_atomic", killed)
        execute_and_calibrate(run)
    assert read_calibration(run.directory) is None
    assert read_calibration(execute_and_calibrate(run)) == read_calibration(finished)
    assert toy.outcome(run.directory) == toy.outcome(finished)


def test_a_failure_leaves_the_run_whole_and_the_next_command_mends_it(lab, finished, monkeypatch, capsys):
    run = lab.prepare("fed-ncm")
    with monkeypatch.context() as patch:
        patch.setattr(FedNCM, "without_images", lambda *_: 1 / 0)
        record = (execute_and_calibrate(run) / "record.json").read_bytes()
    assert "has no calibration" in capsys.readouterr().err and read_calibration(run.directory) is None
    assert read_calibration(execute_and_calibrate(run)) == read_calibration(finished)
    assert (run.directory / "record.json").read_bytes() == record


def test_a_method_that_cannot_leave_images_out_says_so_and_unheld_classes_are_unknown(lab):
    few = {"federation.base_rounds": 1, "federation.rounds": 1, "federation.clients_per_round": 1}
    directory = execute_and_calibrate(lab.prepare("fed-l2p", **few, **{"federation.class_share": 0.5}))
    calibration, never_held = read_calibration(directory), read_record(directory).never_held
    assert len(never_held) == 4 and calibration.counts == [0 if label in never_held else 8 for label in range(8)]
    assert calibration.trained_on == 2 * 8 + 2 * 5 and "cannot leave them out" in " ".join(calibration.summary())


@pytest.mark.parametrize(
    ("dataset", "settings", "reason"),
    [("folder", {"privacy.epsilon": 8.0}, "privacy.epsilon"), ("digits", {}, "your own images")],
)
def test_private_runs_and_benchmarks_store_none(lab, finished, tmp_path, dataset, settings, reason):
    plan = plan_run("fed-ncm", "demo", dataset, toy.settings_for("fed-ncm") | settings)
    run = replace(lab.prepare("fed-ncm", tmp_path), plan=plan)
    shutil.copytree(finished, run.directory, ignore=shutil.ignore_patterns(CALIBRATION_FILE))
    calibration_run.add_calibration(run)
    assert read_calibration(run.directory) is None
    assert reason in why_uncalibrated(dataset, plan.flat)


def test_a_damaged_file_is_named(finished, tmp_path):
    path = shutil.copy(finished / CALIBRATION_FILE, tmp_path / CALIBRATION_FILE)
    stored = json.loads(path.read_text())
    stored["calibration"]["counts"].pop()
    path.write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"damaged.*means do not match"):
        read_calibration(tmp_path)
