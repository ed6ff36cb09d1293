"""Every complete copy of CIFAR-100 gives the runs of the canonical one, and no other copy does."""

import json
from dataclasses import replace

import numpy as np
import pytest

import made_up_cifar as cifar
import toy
from ffscil.datasets import cifar100
from ffscil.datasets.shared.canonical import ReorderedImages, in_canonical_order, read_index
from ffscil.images import cache
from ffscil.images.dataset import UNUSED, ArrayImages, Dataset, LabelledImages, load_dataset
from ffscil.plan import plan_run
from ffscil.runs.runner import prepare
from ffscil.settings import DataSettings
from paths import ROOT

SMALL = toy.SETTINGS | {"split.base_classes": 2, "split.base_images": 3, "split.test_images": 2, "shots": 2}
COPIES = {
    "packed": cifar.write_official,
    "unpacked": lambda root, splits, patch: cifar.write_official(root, splits, patch, packed=False),
    "binary": lambda root, splits, _: cifar.write_binary(root, splits),
    "other file names": lambda root, splits, _: cifar.write_folders(root, splits),
    "encoded again": lambda root, _, __: cifar.write_folders(root, cifar.made_up(), compress_level=0),
    "bitmaps": lambda root, splits, _: cifar.write_folders(root, splits, suffix="bmp"),
    "other class names": lambda root, splits, _: cifar.write_folders(root, splits, ["3", "Bed", "cup", "0"]),
}


@pytest.fixture
def canonical(tmp_path, monkeypatch):
    return cifar.install_canonical(tmp_path, monkeypatch)


def load(folder, **settings):
    return load_dataset("cifar100", folder, DataSettings(**settings))


def content(dataset):
    rows = np.random.default_rng(0).permutation(len(dataset.train.labels))
    parts = [(part.labels.tolist(), part.images.read(rows).tobytes()) for part in (dataset.train, dataset.test)]
    return dataset.class_names, parts, dataset.notes, dataset.fingerprint()


@pytest.mark.parametrize("form", COPIES)
def test_a_copy_of_the_same_images_is_the_canonical_data_set(canonical, tmp_path, monkeypatch, form):
    copy = COPIES[form](tmp_path / "copy", cifar.shuffled(cifar.made_up()), monkeypatch)
    assert content(load(copy)) == content(load(canonical)) == content(load(canonical, order="own"))
    assert load(copy, order="own").fingerprint() != load(canonical).fingerprint()


@pytest.mark.parametrize("seed", range(5))
def test_no_order_of_the_images_matters(canonical, tmp_path, seed):
    copy = cifar.write_binary(tmp_path / "copy", cifar.shuffled(cifar.made_up(), seed))
    assert content(load(copy)) == content(load(canonical))


def test_a_run_on_the_archive_is_the_run_on_the_class_folders(canonical, tmp_path, monkeypatch):
    archive = cifar.write_official(tmp_path / "copy", cifar.shuffled(cifar.made_up()), monkeypatch)
    plan = plan_run("fed-ncm", "laptop", "cifar100", SMALL)
    first, second = (prepare(plan, data, tmp_path / f"results-{data.name}").execute() for data in (canonical, archive))
    assert first.name == second.name and toy.outcome(first) == toy.outcome(second)


def one_pixel(splits):
    splits["train"][9][1][0, 0, 0] ^= 1


def swapped_labels(splits):
    train = splits["train"]
    train[4], train[20] = (0, train[20][1]), (3, train[4][1])


def swapped_splits(splits):
    splits["train"][4], splits["test"][1] = splits["test"][1], splits["train"][4]


def another_image_twice(splits):
    splits["train"][1] = splits["train"][4]


@pytest.mark.parametrize("write", [cifar.write_binary, cifar.write_folders])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (one_pixel, "1 of its 36 images have other pixels"),
        (swapped_labels, "2 of its 36 images are in another class or split"),
        (swapped_splits, "2 of its 36 images are in another class or split"),
        (another_image_twice, "1 of its 36 images are in another class or split than in theirs, or stand twice"),
        (lambda splits: splits["test"].pop(), "24 training and 11 test images, and theirs has 4 classes with 24"),
    ],
)
def test_other_images_keep_their_fingerprint_and_say_why(canonical, tmp_path, write, change, cause):
    change(splits := cifar.made_up())
    dataset = load(copy := write(tmp_path / "copy", splits), allow_partial=True)
    assert dataset.fingerprint() == load(copy, allow_partial=True, order="own").fingerprint()
    assert dataset.fingerprint() != load(canonical).fingerprint()
    assert "cannot join" in dataset.remarks[-1] and cause in dataset.remarks[-1]
    assert ("partial copy" if dataset.partial else "not have the same images") in dataset.notes[-1]


def test_lossy_and_damaged_files_and_swapped_class_names_are_named(canonical, tmp_path):
    lossy = cifar.write_folders(tmp_path / "lossy", cifar.made_up(), suffix="jpg")
    assert "36 of its 36 images have other pixels" in load(lossy).remarks[-1]
    swapped = cifar.write_folders(tmp_path / "swapped", cifar.made_up(), ["apple", "bed", "fox", "cup"])
    assert "18 of its 36 images are in another class" in load(swapped).remarks[-1]
    (damaged := canonical / "test/cup/07.png").write_bytes(b"\x89PNG")
    assert f"cannot be read:\n  {damaged} (test, cup)" in load(canonical).remarks[-1]


def test_equal_short_hashes_are_not_enough(canonical, tmp_path):
    dataset = load(cifar.write_binary(tmp_path / "copy", cifar.made_up()), order="own")
    index = replace(read_index(cifar100.INDEX_FILE), digest="of other images")
    assert in_canonical_order(dataset, index, "CIFAR-100").fingerprint() == dataset.fingerprint()


def test_the_canonical_files_are_never_decoded_to_load_and_others_once(canonical, tmp_path, monkeypatch):
    copy = cifar.write_folders(tmp_path / "copy", cifar.shuffled(cifar.made_up()))
    moved = cifar.write_folders(tmp_path / "moved", cifar.made_up())
    fingerprint = load(copy).fingerprint()
    monkeypatch.setattr(cache, "decode", None)
    assert load(copy).fingerprint() == load(moved).fingerprint() == fingerprint and not load(moved).remarks


def test_index_lists_keep_naming_the_rows_of_the_archive(canonical, tmp_path, monkeypatch):
    archive = cifar.write_official(tmp_path / "copy", splits := cifar.shuffled(cifar.made_up()), monkeypatch)
    (tmp_path / "session_1.txt").write_text("5\n17\n")
    dataset = load(archive, index_lists=str(tmp_path))
    assert np.array_equal(dataset.train.images.read(dataset.listed), [splits["train"][row][1] for row in (5, 17)])


def test_the_shipped_index_gives_the_fingerprint_of_the_reference_runs():
    index = read_index(cifar100.INDEX_FILE)
    none = ArrayImages(np.empty(0))
    source = ReorderedImages(none, none, index, np.empty(0))
    train, test = (
        LabelledImages(source, np.where(used, index.labels, UNUSED)) for used in (~index.is_test, index.is_test)
    )
    records = (ROOT / "results/reference").glob("*_cifar100_*/record.json")
    stored = {json.loads(path.read_text())["data_fingerprint"] for path in records}
    assert stored == {index.fingerprint} == {Dataset(index.class_names, train, test, 32).fingerprint()}
    assert len(index.short_hashes) == 60_000 and cifar100.INDEX_FILE.stat().st_size < 300_000
