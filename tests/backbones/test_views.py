"""What a training step and a test see of an image."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.transforms import RandomResizedCrop

from ffscil.backbones.loading import CPU, load_backbone
from ffscil.backbones.pixels import bicubic_by_products
from ffscil.method import image_tensor
from ffscil.methods.shared.augment import cnn_view, crop_extents
from ffscil.methods.shared.views import prompt_batches
from ffscil.plan import plan_run
from ffscil.settings import BackboneSettings

TINY = {"name": "test_vit", "weights": "random", "size": 32}


def first_round(lab, **changes):
    trace = lab.untrained("fed-dualp", **changes)
    method, data = trace.method, trace.data([0, 1, 2])
    return method, data, list(prompt_batches(method.backbone, method.shape, method.settings, data, trace.tasks[0]))


@pytest.mark.parametrize("augment", ["none", "flip", "crop"])
def test_a_query_is_the_frozen_feature_of_its_view(lab, augment):
    method, _, batches = first_round(lab, augment=augment)
    for batch in batches:
        torch.testing.assert_close(batch.query, method.backbone(batch.view), atol=1e-4, rtol=1e-4)


def test_an_uncropped_query_is_that_of_the_whole_image(lab):
    method, data, batches = first_round(lab, augment="crop", query="uncropped")
    queries, labels = (torch.cat([getattr(batch, name) for batch in batches]) for name in ("query", "labels"))
    same = (queries[:, None] == data.map(method.backbone.features)).all(2)
    assert (same.sum(0) == 1).all() and torch.equal(data.labels[same.int().argmax(1)], labels)


def test_filtered_batches_are_more_and_smaller_and_hold_each_image_once(lab):
    trace = lab.untrained("uopp", filtered_batches=True, batch_size=8)
    batches = trace.method.settings.batch_positions(trace.data([0, 1]), trace.tasks[0])
    # 2 of 4 classes: the task's 32 images make 4 batches, which keep 16.
    assert len(batches) == 4 and torch.cat(batches).sort().values.tolist() == list(range(16))


def test_redrawn_crops_have_torchvisions_mean_area():
    boxes = [RandomResizedCrop.get_params(torch.empty(1, 500, 500), (0.05, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    theirs = sum(height * width for _, _, height, width in boxes) / len(boxes) / 500**2
    redrawn, clamped = (float(crop_extents(20000, 0.05, redraw).prod(1).mean()) for redraw in (True, False))
    assert redrawn == pytest.approx(theirs, abs=0.015) and clamped == pytest.approx(0.52, abs=0.01)


def test_the_cnns_crops_are_windows_of_the_padded_images(lab):
    images, shape = torch.rand(6, 3, 16, 16), replace(lab.untrained("fed-ncm").method.shape, mirror=False)
    torch.manual_seed(1)
    corners = torch.randint(5, (6, 2)).tolist()
    padded = functional.pad(images, [2] * 4)
    windows = [one[:, top : top + 16, left : left + 16] for one, (top, left) in zip(padded, corners, strict=True)]
    torch.manual_seed(1)
    assert torch.equal(cnn_view(images, shape), torch.stack(windows))


@pytest.mark.parametrize("side", [32, 224, 256, 300])
def test_the_releases_test_image_is_224_px_out_of_256(side):
    images = torch.rand(1, 3, side, side)
    enlarged = functional.interpolate(images, 256, mode="bicubic", antialias=side > 256)
    torch.testing.assert_close(bicubic_by_products(images, 224, 256), enlarged[..., 16:240, 16:240], atol=1e-4, rtol=0)


def test_preprocessing_follows_its_settings_and_leaves_training_crops_whole():
    vit = load_backbone("vit", BackboneSettings(**TINY, normalise="none", test_crop=0.5), 32, CPU)
    framed = torch.zeros(1, 3, 32, 32, dtype=torch.uint8)
    framed[..., 4:28, 4:28] = 51
    torch.testing.assert_close(vit.preprocess(framed), torch.full((1, 3, 32, 32), 0.2))
    assert torch.equal(vit.preprocess(framed / 255), framed / 255)
    assert vit.signature != load_backbone("vit", BackboneSettings(**TINY, normalise="none"), 32, CPU).signature


def test_a_record_holds_the_normalisation(lab):
    record = lab.trace("fed-ncm", **{"backbone.normalise": "none"}).record
    assert record.provenance["normalisation"] == {"mean": [0, 0, 0], "std": [1, 1, 1]}
    assert "unnormalised" in record.backbone


def test_desk_is_papers_vit_with_laptops_data_and_rounds():
    desk, laptop, paper = (plan_run("fed-l2p", profile) for profile in ("desk", "laptop", "paper"))
    vit = ("backbone.name", "backbone.size", "backbone.normalise", "backbone.test_crop")
    assert desk.flat == laptop.flat | {key: paper.flat[key] for key in vit}


def test_a_cnn_from_scratch_can_start_as_the_releases_do():
    usual = BackboneSettings(cnn="test_resnet")
    released = BackboneSettings(cnn="test_resnet", cnn_last_norm="one", cnn_normalise="cifar")
    for settings, scale, red in ((usual, 0, 0.5), (released, 1, 0.5071)):
        cnn = load_backbone("cnn", settings, 32, CPU)
        assert (cnn.initial_weights()["layer1.0.bn2.weight"] == scale).all() and cnn.normalisation["mean"][0] == red


def test_released_batches_can_keep_the_datas_order(lab, monkeypatch):
    run, seen = lab.prepare("fed-ncm", **{"evaluation.shuffle": False}), []
    monkeypatch.setattr(run.method_class, "predict_released", lambda self, state, images, *_: seen.append(images))
    run.execute()
    assert torch.equal(seen[0], image_tensor(run.dataset.test.images.read(np.arange(20)), CPU.device))
