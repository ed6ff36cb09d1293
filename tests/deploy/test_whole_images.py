"""A user's whole photo is seen, in training and in every way of using the model."""

import os

import numpy as np
import pytest
from PIL import Image

import ffscil
import toy
from ffscil.deploy.predict_onnx import OnnxModel
from ffscil.images.dataset import load_dataset
from ffscil.plan import plan_run
from ffscil.registry import datasets, profiles
from ffscil.runs.record import read_record
from ffscil.runs.runner import prepare

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

COLOURS = dict(zip(["a", "b", "c", "new"], toy.COLOURS, strict=False))
SETTINGS = toy.NETWORKS | {"data.image_side": 32, "shots": 2}


def wide_photos(root, names, count=5):
    """Only the left quarter of a photo has its class's colour."""
    for name in names:
        (root / name).mkdir(parents=True)
        for index in range(count):
            photo = Image.new("RGB", (96, 24), "grey")
            photo.paste(toy.picture(COLOURS[name], np.random.default_rng(index), 24))
            photo.save(root / name / f"{index}.png")
    return root


def run_on(data, results, dataset="folder", **changes):
    return ffscil.run("fed-ncm", "demo", dataset=dataset, data=data, settings=SETTINGS | changes, results=results)


def test_an_object_at_the_edge_is_seen_by_the_run_by_a_lesson_and_by_every_form_of_the_model(cli, tmp_path):
    run = run_on(wide_photos(tmp_path / "photos", "abc"), tmp_path / "results")
    assert read_record(run).row("strict") == [100, 100]
    assert cli("learn", run, wide_photos(tmp_path / "lesson", ["new"]), "--out", tmp_path / "taught")[0] == 0
    assert cli("pack", tmp_path / "taught", "--out", tmp_path / "model", "--onnx")[0] == 0

    paths = sorted(wide_photos(tmp_path / "asked", COLOURS, 1).rglob("*.png"))
    model, photos = ffscil.load_model(tmp_path / "model"), [Image.open(path).copy() for path in paths]
    for images in (paths, photos, [np.asarray(photo) for photo in photos]):
        assert model.predict(images) == list(COLOURS)
    answers = OnnxModel(tmp_path / "model" / "model.onnx").answers(paths)
    assert [answer.name for answer in answers] == list(COLOURS)
    assert "The whole image is resized" in (tmp_path / "model" / "README.md").read_text()


def test_sites_see_their_whole_photos(tmp_path):
    for site, names in (("north", "ab"), ("south", "c")):
        wide_photos(tmp_path / "sites" / site, names)
    assert read_record(run_on(tmp_path / "sites", tmp_path / "results", "sites")).row("strict") == [100, 100]


def test_the_two_fits_share_neither_cached_pixels_nor_a_fingerprint(tmp_path):
    root = wide_photos(tmp_path / "photos", "abc")
    plans = [plan_run("fed-ncm", "demo", "folder", SETTINGS | changes) for changes in ({"data.fit": "crop"}, {})]
    cropped, whole = (load_dataset("folder", root, plan.settings.data) for plan in plans)
    assert np.ptp(cropped.train.images.read(np.arange(15))) == 0
    assert whole.train.images.read(np.array([0]))[0, :, :6].mean((0, 1)) == pytest.approx(COLOURS["a"], abs=5)
    assert [len(set(one.train.images.pixel_hashes())) for one in (cropped, whole)] == [1, 15]
    assert cropped.fingerprint() != whole.fingerprint()


def test_square_images_keep_the_identity_of_their_runs(lab, tmp_path):
    earlier = {"data.fit": "crop", "federation.named_sites": "drawn"}
    plans = [plan_run("fed-ncm", "demo", "folder", SETTINGS | changes) for changes in ({}, earlier)]
    assert len({prepare(plan, lab.data, tmp_path).directory for plan in plans}) == 1


@pytest.mark.parametrize("profile", profiles())
def test_no_profile_crops_a_users_photos_and_benchmarks_keep_their_crop(profile):
    for name in datasets():
        settings = plan_run("fed-ncm", profile, name).settings
        if name in ("folder", "sites"):
            assert (settings.data.fit, settings.backbone.test_crop, settings.augment) == ("squash", 1, "flip")
        else:
            assert settings.data.fit == "crop"
