"""Copies of one image: on one side of our own hold-outs, and warned of across a given split."""

import shutil

import numpy as np
import pytest
from PIL import Image

import toy
from ffscil.images.dataset import UNUSED, hold_out, load_dataset
from ffscil.plan import plan_run
from ffscil.protocol.scenario import build_scenario
from ffscil.settings import DataSettings


def load(path):
    return load_dataset("folder", path, DataSettings(image_side=32))


def pictures(source, rows):
    return {image.tobytes() for image in source.read(np.asarray(rows))}


def with_copies(root, suffix):
    toy.write_folders(root, list("abcd"), train=6, test=1)
    for path in list(root.glob("train/*/*.png")):
        Image.open(path).save(path.with_name(f"{path.stem} (1){suffix}"))
    return root


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
@pytest.mark.parametrize("as_manifest", [False, True])
def test_copies_stay_on_one_side_of_the_hold_out(tmp_path, suffix, as_manifest):
    data = with_copies(tmp_path, suffix) / "train"
    if as_manifest:
        (data / "manifest.csv").write_text("path,label\n" + "".join(f"{p},{p.parent.name}\n" for p in data.glob("*/*")))
    dataset = load(data)
    train, test = (pictures(p.images, np.flatnonzero(p.labels != UNUSED)) for p in (dataset.train, dataset.test))
    assert (len(train), len(test), len(train & test)) == (20, 4, 0)


def test_copies_stay_on_one_side_when_tuning(tmp_path):
    changes = {"tuning.enabled": True, "split.base_classes": 3, "tuning.base_classes": 2, "shots": 1}
    scenario = build_scenario(
        load(with_copies(tmp_path, ".bmp")), plan_run("fed-ncm", "demo", "folder", changes).settings
    )
    train, test = (
        pictures(scenario.train_images, np.concatenate(r)) for r in (scenario.train_rows, scenario.test_rows)
    )
    assert len(test) == 3 and not train & test


@pytest.mark.parametrize("seed", range(30))
def test_a_hold_out_never_parts_copies_and_is_the_plain_one_without_them(seed):
    random = np.random.default_rng(seed)
    queues = np.split(random.permutation(60), [10, 35])
    wanted = random.integers(1, 8, 3).tolist()
    assert hold_out(queues, wanted, np.arange(60)).tolist() == hold_out(queues, wanted, None).tolist()
    originals = random.integers(40, size=60)
    held = hold_out(queues, wanted, originals)
    assert len(set(held)) == len(held) and not set(originals[held]) & set(np.delete(originals, held))
    assert all(0 < np.isin(queue, held).sum() < len(queue) for queue in queues)


@pytest.mark.parametrize("copy", ["copy.png", "copy.jpg"])
def test_a_large_jpeg_matches_its_copy_in_any_format(tmp_path, copy):
    toy.write_folders(tmp_path, list("ab"), train=2, test=1)
    toy.picture((99, 99, 99), np.random.default_rng(0), 200).save(photo := tmp_path / "train/a/photo.jpg")
    if copy.endswith(".jpg"):
        (tmp_path / "test/a" / copy).write_bytes(photo.read_bytes() + b"other bytes")
    else:
        Image.open(photo).save(tmp_path / "test/a" / copy)
    assert load(tmp_path).notes == ("1 of 3 test images are copies of training images, so accuracy may be overstated.",)


def test_a_run_and_its_table_tell_of_copies_across_a_given_split(cli, tmp_path):
    data = toy.write_folders(tmp_path / "data", list("abc"), train=2, test=1)
    shutil.copy(data / "train/a/train0.png", data / "test/a/same.png")
    shutil.copy(data / "train/b/train0.png", data / "train/c/other.png")
    words = ["--profile", "demo", "--dataset", "folder", "--data", data, "--results", tmp_path / "results"]
    words += toy.flags(toy.NETWORKS | {"shots": 1})
    code, _, err = cli("run", "--method", "fed-ncm", *words)
    assert code == 0 and f"train0.png = {data}/test/a/same.png" in err and f"= {data}/train/c/other.png" in err
    (experiment := tmp_path / "mine.toml").write_text('methods = ["fed-ncm"]\n')
    code, out, err = cli("report", experiment, *words, "--out", tmp_path / "out")
    assert code == 0, err
    assert "1 of 4 test images are copies of training images" in out and "1 images have copies under another" in out


def test_data_check_lists_every_copy_in_the_test(cli, tmp_path):
    data = toy.write_folders(tmp_path / "data", list("ab"), train=2, test=1)
    for name in ("x.png", "y.png"):
        shutil.copy(data / "train/a/train0.png", data / "test/a" / name)
    code, out, _ = cli("data", "check", data, "--out", tmp_path)
    assert code == 0 and "Duplicates across train and test: 2" in out and "Warning: 2 of 4 test images" in out
