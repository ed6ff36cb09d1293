"""Copies of one image: on one side of our own hold-outs, and warned of across a given split."""

import shutil

import numpy as np
import pytest
from PIL import Image

import toy
from ffscil.errors import UserError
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
    assert load(tmp_path).notes == ("1 of 3 test images are copies of training images, and are left out.",)


def test_a_run_and_its_table_tell_of_copies_across_a_given_split(cli, tmp_path):
    data = toy.write_folders(tmp_path / "data", list("abc"), train=2, test=1)
    shutil.copy(data / "train/a/train0.png", data / "test/a/same.png")
    shutil.copy(data / "train/b/train0.png", data / "train/c/other.png")
    words = ["--profile", "demo", "--dataset", "folder", "--data", data, "--results", tmp_path / "results"]
    words += toy.flags(toy.NETWORKS | {"shots": 1})
    code, _, err = cli("run", "--method", "fed-ncm", *words)
    assert code == 0 and "and are left out" in err and f"= {data}/train/c/other.png" in err
    (experiment := tmp_path / "mine.toml").write_text('methods = ["fed-ncm"]\n')
    code, out, err = cli("report", experiment, *words, "--out", tmp_path / "out")
    assert code == 0, err
    assert "1 of 4 test images are copies of training images" in out and "1 images have copies under another" in out


def test_data_check_lists_every_copy_in_the_test(cli, tmp_path):
    data = toy.write_folders(tmp_path / "data", list("ab"), train=2, test=1)
    for name in ("x.png", "y.png"):
        shutil.copy(data / "train/a/train0.png", data / "test/a" / name)
    code, out, _ = cli("data", "check", data, "--out", tmp_path)
    assert code == 0 and "Duplicates across train and test: 2" in out and "2 of 4 test images" in out


def photo(seed):
    """A smooth picture in several colours, as real photos are at a small size."""
    blots = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blots).resize((120, 120), Image.Resampling.BICUBIC)


def write_photos(root, count, first_seed=0, sides=(120,)):
    for label, name in enumerate("ab"):
        (root / name).mkdir(parents=True)
        for number in range(count):
            for side in sides:
                smaller = photo(first_seed + 100 * label + number).resize((side, side))
                smaller.save(root / name / f"{number}-{side}.jpg", quality=80)
    return root


def photos_in(part):
    return {part.images.name(row).rpartition("-")[0] for row in np.flatnonzero(part.labels != UNUSED)}


def test_resized_copies_stay_on_one_side_of_the_hold_out(tmp_path):
    dataset = load(write_photos(tmp_path, 10, sides=(120, 90, 64)))
    train, test = photos_in(dataset.train), photos_in(dataset.test)
    assert (len(train), len(test), len(train & test)) == (16, 4, 0)


def test_different_photos_and_a_benchmarks_files_have_no_near_copies(tmp_path):
    assert load(write_photos(tmp_path / "different", 40)).originals is None
    resized = write_photos(tmp_path / "resized", 5, sides=(120, 64))
    for name, wordnet_id in zip("ab", ("n01443537", "n01484850"), strict=True):
        (resized / name).rename(resized / wordnet_id)
    assert load_dataset("imagenet-r", resized, DataSettings(image_side=32, allow_partial=True)).originals is None


def test_a_resized_copy_across_a_given_split_is_named(cli, tmp_path):
    write_photos(tmp_path / "data/train", 4)
    write_photos(tmp_path / "data/test", 2, first_seed=3, sides=(64,))
    assert load(tmp_path / "data").notes[0].startswith("2 of 4 test images are copies of training images")
    _, out, _ = cli("data", "check", tmp_path / "data", "--out", tmp_path)
    assert f"across train and test: 2\n  {tmp_path}/data/train/a/3-120.jpg = {tmp_path}/data/test/a/0-64.jpg" in out


@pytest.mark.parametrize("side", [120, 64])
def test_no_copy_of_a_training_image_is_ever_scored(tmp_path, side):
    write_photos(tmp_path / "train", 4)
    write_photos(tmp_path / "test", 3, first_seed=2, sides=(side,))
    dataset = load(tmp_path)
    assert photos_in(dataset.test) == {f"{tmp_path}/test/{name}/2" for name in "ab"}
    assert len(photos_in(dataset.train)) == 8
    (tmp_path / f"test/b/2-{side}.jpg").unlink()
    with pytest.raises(UserError, match="All test images of these classes are copies of training images:\n  b\n"):
        load(tmp_path)


@pytest.mark.parametrize("count", [5, 30])
def test_the_photos_of_a_fixed_camera_are_not_taken_for_copies(tmp_path, count):
    for label, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        for number in range(count):
            (scene := photo(label)).putpixel((number, number), (0, 0, 0))
            scene.save(tmp_path / name / f"{number}.png")
    dataset = load(tmp_path)
    assert dataset.originals is None and (dataset.test.labels != UNUSED).sum() == 2 * count // 5
    assert f"{2 * count} images look so alike" in dataset.notes[0]
