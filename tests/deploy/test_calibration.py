"""Calibrated confidences and the answer `unknown`."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import ffscil
import toy
from ffscil.deploy import calibration_run, confidence
from ffscil.deploy.calibration import CALIBRATION_FILE, read_calibration, why_uncalibrated
from ffscil.deploy.calibration_fitting import Labelled, calibrated, folds
from ffscil.deploy.calibration_run import execute_and_calibrate
from ffscil.deploy.confidence import (
    calibration_error,
    class_weights,
    left_out_likeness,
    lowest_share,
    near_copy_groups,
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
    expected = calibrated(once, no_scores(3)).model_copy(update={"near_copies": 24})
    assert calibrated(once.where(np.tile(np.arange(12), 3)), no_scores(3)) == expected
    assert calibrated(once.where(np.array([0, 0, 4, 4, 8])), no_scores(3)) is None


def bursts(random, images, frames):
    values = np.repeat(images.values, frames, 0)
    return Labelled(
        unit(values + 0.2 * random.normal(size=values.shape) / WIDTH**0.5), np.repeat(images.labels, frames)
    )


@pytest.mark.parametrize(("photos", "frames"), [(2, 10), (4, 5), (10, 2)])
def test_bursts_of_near_copies_do_not_raise_the_rejected_share(photos, frames):
    random, rejected = np.random.default_rng(0), []
    for _ in range(15):
        centres = unit(random.normal(size=(10, WIDTH)))
        calibration = calibrated(bursts(random, clouds(random, centres, photos), frames), no_scores(10))
        assert calibration.counts == [photos] * 10 and calibration.near_copies == 10 * photos * (frames - 1)
        rejected.append(calibration.is_unknown(clouds(random, centres, 50).values).mean())
    assert np.mean(rejected) < 0.075


def test_a_class_that_is_taught_from_one_burst_is_as_wide_as_one_from_a_single_photo():
    random = np.random.default_rng(0)
    centres = unit(random.normal(size=(6, WIDTH)))
    earlier, photos = calibrated(clouds(random, centres[:5], 20), no_scores(5)), clouds(random, centres, 1)
    photo = photos.where(photos.labels == 5)
    from_burst, from_photo = (calibrated(one, no_scores(6), earlier) for one in (bursts(random, photo, 5), photo))
    assert from_burst.threshold() == earlier.threshold()
    assert from_burst.likeness(centres[5:]) == pytest.approx(from_photo.likeness(centres[5:]), rel=0.1)


def test_near_copies_are_left_out_together():
    features, labels = np.array([[1, 0], [0, 1], [0.96, 0.28], [1, 0], [1, 0]]), np.array([0, 0, 0, 1, 1])
    groups = near_copy_groups(features, labels, usual=0.2)
    assert groups.tolist() == [0, 1, 0, 3, 3] and near_copy_groups(features, labels, usual=0.1)[2] == 2
    assert [np.flatnonzero(fold).tolist() for fold in folds(labels, groups)] == [[0, 2], [1]]


@pytest.mark.parametrize("count", [2, 5, 40])
def test_a_released_calibration_hides_single_images_and_keeps_its_threshold(count):
    random = np.random.default_rng(count)
    exact = calibrated(clouds(random, unit(random.normal(size=(8, WIDTH))), count), no_scores(8))
    released = exact.for_release()
    assert np.isclose(np.array(exact.held_out)[:, None], released.held_out, rtol=0, atol=1e-6).any(1).sum() <= 1
    assert released.threshold() == pytest.approx(exact.threshold(), abs=1e-12) and released.for_release() == released
    for share in (0.01, 0.2):
        assert released.threshold(share) == pytest.approx(exact.threshold(share), abs=np.std(exact.held_out) / 8)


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


@pytest.fixture(scope="module")
def finished(lab):
    return execute_and_calibrate(lab.prepare("fed-ncm"))


def test_it_changes_nothing_that_a_run_measures(lab, finished):
    plain = lab.trace("fed-ncm").directory
    assert finished.name == plain.name and toy.outcome(finished) == toy.outcome(plain)
    calibration = read_calibration(finished)
    assert sum(calibration.counts) == len(calibration.held_out) == 64 - calibration.near_copies
    assert set(calibration.counts) <= {7, 8} and not calibration.trained_on  # two noisy colours may be near copies
    assert calibration.evaluation.images == 40 and calibration.evaluation.roc_auc > 0.9


def test_test_images_choose_nothing(lab, finished):
    run = lab.prepare("fed-ncm")
    test = run.dataset.test
    relabelled = replace(test, labels=np.where(test.labels < 0, test.labels, 7 - test.labels))
    other = read_calibration(execute_and_calibrate(replace(run, dataset=replace(run.dataset, test=relabelled))))
    assert other.evaluation.calibration_error > 0.5
    assert other.model_dump(exclude={"evaluation"}) == read_calibration(finished).model_dump(exclude={"evaluation"})


def test_a_run_on_bursts_scores_no_image_while_its_near_copy_is_in_the_state(lab, tmp_path, monkeypatch):
    data = toy.write_folders(tmp_path / "data", train=3)
    for path in list(data.glob("train/*/*")):
        for frame in range(3):
            photo = Image.open(path)
            photo.putpixel((frame, 0), photo.getpixel((9, 9)))
            photo.save(path.with_stem(f"{path.stem}-{frame}"))
    left_out = []

    def without_images(self, state, data, counts, real=FedNCM.without_images):
        left_out.append(data.labels.bincount()[:4].tolist())
        return real(self, state, data, counts)

    monkeypatch.setattr(FedNCM, "without_images", without_images)
    settings = toy.SETTINGS | {"federation.class_share": 1.0}
    run = ffscil.run("fed-ncm", "demo", dataset="folder", data=data, results=tmp_path, settings=settings)
    assert left_out == [[4] * 4] * 3 and read_calibration(run).counts == [3] * 8


def test_test_images_that_break_the_promise_are_reported_with_a_share_that_keeps_it(lab, finished, cli, tmp_path):
    assert read_calibration(finished).excess_rejection() is None
    data = shutil.copytree(lab.data, tmp_path / "data")
    for path in data.glob("test/*/*"):
        Image.open(path).point(lambda value: 0.97 * value).save(path)
    run = ffscil.run("fed-ncm", "demo", dataset="folder", data=data, results=tmp_path, settings=toy.SETTINGS)
    tested = read_calibration(run).evaluation
    assert cli("pack", run, "--out", tmp_path / "model")[0] == 0
    said = f"--unknown rejected {tested.known_rejected:.1%} of the known test images, and not 5%"
    card = (tmp_path / "model" / "README.md").read_text()
    assert said in card
    (share,) = re.findall(r"--reject (\S+)", card)

    _, out, err = cli("predict", tmp_path / "model", data / "test", "--unknown")
    assert out.count(",unknown") == round(40 * tested.known_rejected) > 4 and said in err
    _, out, err = cli("predict", tmp_path / "model", data / "test", "--reject", share)
    assert out.count(",unknown") <= 2 and said not in err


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


def test_a_method_that_cannot_leave_images_out_says_so_and_unheld_classes_are_unknown(lab, monkeypatch):
    monkeypatch.setattr(confidence, "NEAR_COPY", 0)  # so that every image counts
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
