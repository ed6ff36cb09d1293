"""Tiny-ImageNet and ImageNet-R, on made-up copies of their layouts."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import yaml

import toy
from ffscil.datasets import imagenet_r, miniimagenet, tiny_imagenet
from ffscil.datasets.download import Archive
from ffscil.datasets.shared.imagenet_classes import distinct_names
from ffscil.errors import UserError
from ffscil.images.dataset import load_dataset
from ffscil.io.paths import package_dir
from ffscil.io.text import read_toml
from ffscil.settings import DataSettings
from ffscil.tools.fetch import fetch_dataset

IDS = ["n01443537", "n01770393", "n01855672"]  # in both data sets
NAMES = ["goldfish", "scorpion", "goose"]
VALIDATION_CLASSES = [2, 0, 1, 1, 2, 0]
STYLES = ["art_0", "art_1", "cartoon_0", "sketch_10", "toy_2"]
FOLDERS = {"tiny-imagenet": "tiny-imagenet-200", "imagenet-r": "imagenet-r"}


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    def download(self, folder):
        raise UserError(f"a download of {self.name} starts")

    monkeypatch.setattr(Archive, "download", download)


def load(name, path, **settings):
    return load_dataset(name, path, DataSettings(**{"image_side": 32, "allow_partial": True} | settings))


def save(path, label, serial, mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    toy.picture(toy.COLOURS[label], np.random.default_rng([label, serial])).convert(mode).save(path, "JPEG")


def write_tiny(root, train="train/{id}/images", val=("val/images",), annotated=True):
    for label, one in enumerate(IDS):
        for at in range(3):
            save(root / train.format(id=one) / f"{one}_{at}.JPEG", label, at, "L" if at == 2 else "RGB")
        (root / train.format(id=one).removesuffix("/images") / f"{one}_boxes.txt").write_text("boxes")
    for at, label in enumerate(VALIDATION_CLASSES):
        for place in val:
            half = "val" if at < 3 else "test"
            save(root / place.format(id=IDS[label], half=half) / f"val_{at}.JPEG", label, 10 + at)
    if annotated:
        lines = [f"val_{at}.JPEG\t{IDS[label]}\t0\t32\t44\t62\n" for at, label in enumerate(VALIDATION_CLASSES)]
        (root / "val/val_annotations.txt").write_text("".join(lines))
    if not (root / "test").exists():
        save(root / "test/images/test_0.JPEG", 0, 99)
    (root / "wnids.txt").write_text("\n".join(IDS[::-1]))
    return root


def write_r(root, place="{id}", step=1):
    for label, one in list(enumerate(IDS))[::step]:
        for at, style in list(enumerate(STYLES))[::step]:
            split = "test" if at < 2 else "train"
            save(root / place.format(id=one, split=split) / f"{style}.jpg", label, at, "L" if at == 3 else "RGB")
    (root / "README.txt").write_text("n01443537 goldfish")
    return root


def write_lists(folder, numbers=(1, 2, 0)):
    folder.mkdir(exist_ok=True)
    for split, styles in (("train", STYLES[:3]), ("test", STYLES[3:])):
        paths = [f"data/imagenet-r/{one}/{style}.jpg" for style in styles for one in IDS]
        content = {"data": paths, "targets": list(numbers) * len(styles)}
        (folder / f"imagenet-r_{split}.yaml").write_text(yaml.safe_dump(content))


WRITERS = {"tiny-imagenet": write_tiny, "imagenet-r": write_r}


def stems(part):
    """The names of each class's images."""
    return [[Path(part.images.name(row)).stem for row in np.flatnonzero(part.labels == label)] for label in range(3)]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return {name: load(name, write(tmp_path_factory.mktemp("clean"))) for name, write in WRITERS.items()}


def test_the_official_tiny_imagenet_is_tested_on_its_annotated_val(clean):
    dataset = clean["tiny-imagenet"]
    assert dataset.class_names == NAMES and dataset.skipped == ()
    assert stems(dataset.train) == [[f"{one}_{at}" for at in range(3)] for one in IDS]
    assert stems(dataset.test) == [["val_1", "val_5"], ["val_2", "val_3"], ["val_0", "val_4"]]
    grey = dataset.train.images.read(np.flatnonzero(dataset.train.labels == 0))[2]
    assert grey.shape == (64, 64, 3) and (grey == grey[..., :1]).all() and grey.std() > 0


@pytest.mark.parametrize(
    "layout",
    [
        {"val": ["val"]},
        {"val": ["val/{id}"]},
        {"val": ["val/images/{id}"]},
        {"val": ["val/images", "val/{id}"]},
        {"val": ["val/{id}/images"], "annotated": False},
        {"train": "Train/{id}", "val": ["Validation/{id}"], "annotated": False},
        {"val": ["test/{id}"], "annotated": False},
        {"val": ["{half}/{id}/images"], "annotated": False},
    ],
)
def test_tiny_imagenet_is_the_same_from_each_layout(tmp_path, clean, layout):
    dataset = load("tiny-imagenet", write_tiny(tmp_path, **layout))
    assert dataset.fingerprint() == clean["tiny-imagenet"].fingerprint() and dataset.skipped == ()


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8-sig"), ("; ", "utf-16"), (" ", "utf-8")])
def test_annotations_are_read_as_people_save_them(tmp_path, clean, separator, encoding):
    path = write_tiny(tmp_path) / "val/val_annotations.txt"
    text = "Labels\nfile\tclass\n\n" + path.read_text().upper()
    path.write_text(text.replace("\t", separator), encoding, newline="\r\n")
    assert load("tiny-imagenet", tmp_path).fingerprint() == clean["tiny-imagenet"].fingerprint()


def test_unclear_validation_labels_are_refused(tmp_path):
    path = write_tiny(tmp_path) / "val/val_annotations.txt"
    save(tmp_path / "val" / IDS[0] / "val_0.JPEG", 2, 10)
    with pytest.raises(UserError, match=f"{IDS[0]} by its folder, and of {IDS[2]} by"):
        load("tiny-imagenet", tmp_path)
    shutil.rmtree(tmp_path / "val" / IDS[0])
    path.write_text(f"{path.read_text()}val_0.JPEG\t{IDS[0]}")
    with pytest.raises(UserError, match="two classes"):
        load("tiny-imagenet", tmp_path)
    path.unlink()
    with pytest.raises(UserError, match=r"no labelled validation images.*val_annotations"):
        load("tiny-imagenet", tmp_path)


def test_a_class_that_was_deleted_from_train_leaves_the_test_too(tmp_path):
    shutil.rmtree(write_tiny(tmp_path) / "train" / IDS[0])
    dataset = load("tiny-imagenet", tmp_path)
    assert dataset.class_names == NAMES[1:] and stems(dataset.test) == [["val_2", "val_3"], ["val_0", "val_4"], []]
    assert len(dataset.skipped) == 2


def test_our_split_of_imagenet_r_is_fixed(tmp_path, clean):
    dataset = clean["imagenet-r"]
    assert dataset.class_names == NAMES and dataset.skipped == () and imagenet_r.OWN_SPLIT_NOTE in dataset.notes
    # Another draw would part new runs from stored ones.
    assert stems(dataset.test) == [["cartoon_0"], ["art_0"], ["art_1"]]
    assert [sorted(a + b) for a, b in zip(stems(dataset.train), stems(dataset.test), strict=True)] == [STYLES] * 3
    assert load("imagenet-r", write_r(tmp_path, step=-1)).fingerprint() == dataset.fingerprint()


@pytest.mark.parametrize("also_unsplit", [False, True])
def test_imagenet_r_keeps_the_split_of_its_folders(tmp_path, also_unsplit):
    if also_unsplit:
        write_r(tmp_path)
    dataset = load("imagenet-r", write_r(tmp_path, "{split}/{id}"))
    assert stems(dataset.test) == [STYLES[:2]] * 3 and stems(dataset.train) == [STYLES[2:]] * 3
    assert imagenet_r.FOLDERS_NOTE in dataset.notes and imagenet_r.OWN_SPLIT_NOTE not in dataset.notes


@pytest.mark.parametrize("are_apart", [False, True])
def test_imagenet_r_follows_the_yaml_lists(tmp_path, are_apart):
    root = write_r(tmp_path / "imagenet-r")
    write_lists(tmp_path / "imagenet_r_utils" if are_apart else root)
    settings = {"index_lists": str(tmp_path)} if are_apart else {}
    dataset = load("imagenet-r", root, **settings)
    assert dataset.class_names == ["goose", "goldfish", "scorpion"] and dataset.skipped == ()
    assert stems(dataset.test) == [STYLES[3:]] * 3 and stems(dataset.train) == [STYLES[:3]] * 3
    assert IDS[2] in dataset.test.images.name(np.flatnonzero(dataset.test.labels == 0)[0])
    assert imagenet_r.LISTS_NOTE in dataset.notes
    (root / IDS[0] / "art_0.jpg").unlink()
    with pytest.raises(UserError, match=r"art_0\.jpg, which is missing"):
        load("imagenet-r", root, allow_partial=False, **settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "only one of"),
        ("", "Cannot read"),
        ("data: [a", "Cannot read"),
        ("data: [a, b]\ntargets: [1]", "Cannot read"),
        ("data: [x/a.jpg]\ntargets: [7]", "names no image"),
        (f"data: [{IDS[0]}/art_0.jpg]\ntargets: [1]", "is in both"),
        (f"data: [{IDS[0]}/toy_2.jpg]\ntargets: [0]", "a second number"),
    ],
)
def test_a_faulty_list_is_refused(tmp_path, text, message):
    write_lists(write_r(tmp_path))
    (path := tmp_path / "imagenet-r_test.yaml").unlink()
    if text is not None:
        path.write_text(text)
    with pytest.raises(UserError, match=message):
        load("imagenet-r", tmp_path)


def test_other_data_is_not_taken_for_a_partial_copy(tmp_path, monkeypatch):
    save(write_r(tmp_path / "a") / "n01440764/0.jpg", 0, 0)
    with pytest.raises(UserError, match="does not have: n01440764"):
        load("imagenet-r", tmp_path / "a")
    monkeypatch.setattr(tiny_imagenet, "CLASSES", 2)
    with pytest.raises(UserError, match="has 3 classes, and Tiny-ImageNet has 2"):
        load("tiny-imagenet", write_tiny(tmp_path / "b"))
    with pytest.raises(UserError, match="has class folders, but is not Tiny-ImageNet"):
        load("tiny-imagenet", tmp_path / "b/train")


@pytest.mark.parametrize(("name", "format"), [("tiny-imagenet", "zip"), ("imagenet-r", "tar"), ("imagenet-r", "zip")])
def test_a_copy_is_found_packed_or_in_a_parent(tmp_path, monkeypatch, clean, name, format):
    for one, write in WRITERS.items():
        write(tmp_path / "all" / FOLDERS[one])
    archive = shutil.make_archive(tmp_path / "packed" / FOLDERS[name], format, tmp_path / "all", FOLDERS[name])
    monkeypatch.setenv("FFSCIL_DATA", str(tmp_path / "all"))
    for place in (tmp_path / "all", None, archive, tmp_path / "packed"):
        assert load(name, place).fingerprint() == clean[name].fingerprint()
    monkeypatch.setattr(Archive, "download", lambda self, folder: Path(archive))
    (tmp_path / "empty").mkdir()
    assert load(name, tmp_path / "empty").fingerprint() == clean[name].fingerprint()


@pytest.mark.parametrize("name", WRITERS)
def test_only_a_missing_copy_is_downloaded(tmp_path, name):
    (other,) = set(WRITERS) - {name}
    WRITERS[other](tmp_path / FOLDERS[other])
    (tmp_path / "cifar100").mkdir()
    with pytest.raises(UserError, match=f"a download of {FOLDERS[name]}"):
        load(name, tmp_path)
    (tmp_path / f"{name}.parquet").touch()
    with pytest.raises(UserError, match="may belong to a copy of"):
        load(name, tmp_path)


@pytest.mark.parametrize("name", WRITERS)
def test_only_a_partial_copy_needs_allow_partial(tmp_path, monkeypatch, clean, name):
    assert clean[name].partial and any("A partial copy" in note for note in clean[name].notes)
    with pytest.raises(UserError, match=r"(?s)3 of 200 classes.*data\.allow_partial"):
        load(name, WRITERS[name](tmp_path), allow_partial=False)
    for constant, value in {"CLASSES": 3, "TRAIN_IMAGES": 3, "TEST_IMAGES": 2}.items():
        monkeypatch.setattr(tiny_imagenet, constant, value)
    monkeypatch.setattr(imagenet_r, "WORDNET_IDS", IDS)
    monkeypatch.setattr(imagenet_r, "IMAGES", 15)
    whole = load(name, tmp_path, allow_partial=False)
    assert not whole.partial and whole.fingerprint() == clean[name].fingerprint()


@pytest.mark.parametrize("name", WRITERS)
def test_fetch_copies_the_labels_too(tmp_path, name):
    root = WRITERS[name](tmp_path / "given")
    if name == "imagenet-r":
        write_lists(root)
    dataset, copy = fetch_dataset(name, str(root), DataSettings(image_side=32, allow_partial=True), tmp_path / "to")
    expected = dataset.fingerprint()
    shutil.rmtree(root)
    assert load(name, copy).fingerprint() == expected


def test_miniimagenet_is_found_beside_imagenet_r(tmp_path):
    write_r(tmp_path / "imagenet-r")
    for label, one in enumerate(miniimagenet.WORDNET_IDS[:2]):
        for at in range(3):
            save(tmp_path / "miniimagenet" / one / f"{at}.jpg", label, at)
    assert load("miniimagenet", tmp_path).class_names == ["house finch", "robin"]


def test_the_classes_are_those_that_timm_lists():
    listed = Path(timm.__file__).parent / "data/_info/imagenet_r_synsets.txt"
    assert listed.read_text().split() == imagenet_r.WORDNET_IDS
    assert distinct_names(["n02012849", "n03126707", IDS[0]]) == ["crane (n02012849)", "crane (n03126707)", "goldfish"]


@pytest.mark.parametrize(("images", "subset"), [("imagenet-1k", ""), ("imagenet-21k", "21k_goog"), ("lvd-142m", "22k")])
def test_imagenet_rs_overlap_is_that_of_timms_class_lists(images, subset):
    synsets = (Path(timm.__file__).parent / f"data/_info/imagenet{subset}_synsets.txt").read_text().split()
    stated = read_toml(package_dir("ffscil.reporting") / "pretraining.toml")["overlap"][images]["imagenet-r"]
    assert stated.startswith(f"all {len(set(imagenet_r.WORDNET_IDS) & set(synsets))} classes")


def test_every_table_says_whose_split_it_is(tmp_path, cli):
    settings = toy.NETWORKS | {"data.allow_partial": True, "data.image_side": 32, "shots": 1}
    settings |= {"split.base_classes": 2, "split.ways": 1, "federation.clients": 2, "federation.clients_per_round": 2}
    words = ["--profile", "demo", "--dataset", "ImageNet-R", "--data", write_r(tmp_path / "r"), "--methods", "fed-ncm"]
    words += ["--results", tmp_path / "results", *toy.flags(settings)]
    experiment = tmp_path / "small.toml"
    experiment.write_text('variants = [{name = "a"}]\noutputs = [{name = "table", kind = "sessions", title = "T"}]')
    code, _, err = cli("sweep", experiment, *words)
    assert code == 0, err
    code, _, err = cli("report", experiment, *words, "--out", tmp_path / "report")
    assert code == 0, err
    tables = list((tmp_path / "report").rglob("table*.md"))
    assert tables and all("ImageNet-R has no official split" in path.read_text() for path in tables)
