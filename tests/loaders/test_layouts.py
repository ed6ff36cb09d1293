"""Split folders, label files, and the other copies of the benchmarks."""

import json
import os
import shutil

import numpy as np
import pytest

import toy
from ffscil.datasets import cifar100, cub200, miniimagenet
from ffscil.datasets.download import Archive
from ffscil.datasets.lesson import read_lesson
from ffscil.errors import UserError
from ffscil.images.dataset import load_dataset
from ffscil.settings import DataSettings
from ffscil.tools.fetch import fetch_dataset

NAMES = ["bolt", "nut", "washer"]
ROWS = [(split, name, at) for split, count in (("train", 2), ("test", 1)) for name in NAMES for at in range(count)]


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    def download(self, folder):
        raise UserError("a download starts")

    monkeypatch.setattr(Archive, "download", download)


def load(path, name="folder", **settings):
    return load_dataset(name, path, DataSettings(image_side=32, **settings))


def write(root, place, splits=("train", "test")):
    """`place` is a pattern for each image's path. Gives the fields of each."""
    random, rows = np.random.default_rng(0), []
    for serial, (split, name, at) in enumerate(ROWS):
        number = NAMES.index(name)
        row = {"split": splits[split == "test"], "name": name, "number": number, "id": f"{number}{at}", "n": serial}
        row["at"] = at
        row["path"] = place.format(**row)
        (root / row["path"]).parent.mkdir(parents=True, exist_ok=True)
        toy.picture(toy.COLOURS[number], random).save(root / row["path"])
        rows.append(row)
    return rows


def tabulate(root, rows, file, header, line):
    for row in rows:
        path = root / file.format(**row)
        text = path.read_text() if path.exists() else header + "\n"
        path.write_text(text + line.format(**row) + "\n")


def content(dataset):
    return [
        [part.images.read(np.flatnonzero(part.labels == label)).tobytes() for part in (dataset.train, dataset.test)]
        for label in range(len(dataset.class_names))
    ]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    write(root := tmp_path_factory.mktemp("clean"), "{split}/{name}/{id}.png")
    return content(load(root))


@pytest.mark.parametrize("place", ["{split}/{name}", "a/b/{split}/{split}/{name}", "{split}/images/{name}"])
@pytest.mark.parametrize(
    "splits",
    [
        ("training_set", "test_set"),
        ("Train", "valid"),
        ("Training Data", "testing"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
        ("trainImages", "eval"),
    ],
)
def test_split_folders_under_their_usual_names(tmp_path, expected, place, splits):
    write(tmp_path, place + "/{id}.png", splits)
    assert (dataset := load(tmp_path)).class_names == NAMES and content(dataset) == expected


def test_folders_beside_train_and_test_are_skipped(tmp_path, expected):
    write(tmp_path, "{split}/{name}/{id}.png")
    for extra in ("test2", "eval", "holdout", "unsorted"):
        shutil.copytree(tmp_path / "test", tmp_path / extra)
    assert content(dataset := load(tmp_path)) == expected and len(dataset.skipped) == 12


@pytest.mark.parametrize("text", ["", "file_name,label\n", "file_name\n00.png\n", "file_name,label\n00.png,\n"])
def test_a_label_file_that_gives_no_training_labels_is_named(tmp_path, text):
    tabulate(tmp_path, write(tmp_path, "{split}/{id}.png"), "{split}/metadata.csv", "file_name,label", "{id},{name}")
    (tmp_path / "train/metadata.csv").write_text(text)
    with pytest.raises(UserError, match=r"train.metadata\.csv gives none"):
        load(tmp_path)


def test_fetch_copies_the_label_files(tmp_path, expected):
    rows = write(tmp_path / "data", "{split}/images/{id}.png")
    tabulate(tmp_path / "data", rows, "{split}.csv", "id,label", "{id},{name}")
    _, copy = fetch_dataset("folder", str(tmp_path / "data"), DataSettings(), tmp_path / "box")
    assert content(load(copy)) == expected


@pytest.mark.parametrize("names", [("train", "car", "bus"), ("train_station", "test_tube", "cat"), ("valid", "b", "c")])
def test_classes_may_sound_like_splits(tmp_path, names):
    write(tmp_path, "{name}/{n}.png")
    for old, new in zip(NAMES, names, strict=True):
        (tmp_path / old).rename(tmp_path / new)
    assert load(tmp_path).class_names == sorted(names)


@pytest.mark.parametrize(
    ("place", "file", "header", "line"),
    [
        ("{split}/{id}.png", "{split}/metadata.csv", "file_name,label", "{id}.png,LABEL"),
        ("x/{split}/images/{id}.png", "x/{split}/labels.csv", "Image;Class", "images/{id}.png;LABEL"),
        ("{split}/{id}.png", "metadata.csv", "file_name,label", "{path},LABEL"),
        ("{split}/{id}.png", "{split}/metadata.jsonl", "", '{{"file_name": "{id}.png", "label": "LABEL"}}'),
        ("{split}_images/{id}.png", "{split}.csv", "id,label", "{id},LABEL"),
        ("images/{n}.png", "{split}_labels.csv", "filename,target", "{n}.PNG,LABEL"),
        ("images/{n}.png", "labels.csv", "id,file,label,split", "7,{n}.png,LABEL,{split}"),
        ("{n}.png", "anything.csv", "path,label,split", "{path},LABEL,{split}"),
    ],
)
@pytest.mark.parametrize(("label", "names"), [("{name}", NAMES), ("{number}", ["0", "1", "2"])])
def test_label_files(tmp_path, expected, place, file, header, line, label, names):
    line = line.replace('"LABEL"', label) if label == "{number}" else line
    tabulate(tmp_path, write(tmp_path, place), file, header, line.replace("LABEL", label))
    assert (dataset := load(tmp_path)).class_names == names and content(dataset) == expected and not dataset.skipped


@pytest.mark.parametrize(
    ("file", "header", "line"),
    [
        ("metadata.csv", "file_name,label", "{path},{name}"),
        ("labels.csv", "file_name,label", "{path},{number}"),
        ("metadata.csv", "class,about", "{name},a photo"),
        ("results.csv", "epoch,loss", "{n},0.5"),
        ("metadata.json", "not even JSON", ""),
        ("README.txt", "Such as 00.png", ""),
    ],
)
def test_a_file_that_agrees_with_the_folders_or_names_no_images_changes_nothing(tmp_path, file, header, line):
    rows = write(tmp_path, "{split}/{name}/{id}.png")
    fingerprint = load(tmp_path).fingerprint()
    tabulate(tmp_path, rows[1:], file, header, line)
    assert load(tmp_path).fingerprint() == fingerprint


def test_class_folders_for_training_and_a_label_file_for_the_test(tmp_path, expected):
    rows = write(tmp_path, "{split}/{name}/{id}.png")
    for path in list(tmp_path.glob("test/*/*")):
        path.rename(tmp_path / "test" / path.name)
    tabulate(tmp_path, rows[6:], "Test.csv", "Path,ClassId", "test/{id}.png,{name}")
    assert content(load(tmp_path)) == expected


@pytest.mark.parametrize("secret", ["", "-1"])
def test_a_test_split_without_labels_is_skipped(tmp_path, secret):
    rows = write(tmp_path, "{split}/{id}.png")
    tabulate(tmp_path, rows[:6], "train/metadata.csv", "file_name,label", "{id}.png,{name}")
    tabulate(tmp_path, rows[6:], "test/metadata.csv", "file_name,label", "{id}.png," + secret)
    dataset = load(tmp_path)
    assert dataset.class_names == NAMES and "held out" in dataset.notes[0] and len(dataset.train.labels) == 6


@pytest.mark.parametrize(
    ("place", "change", "cause"),
    [
        ("{split}/{name}/{id}.png", {"name": "nut"}, "is 'bolt' by its folder, and 'nut' by the file"),
        ("{split}/{name} parts/{id}.png", {"name": "nut"}, "folders give the classes bolt parts, .* gives bolt, nut"),
        ("{split}/{id}.png", {"split": "test"}, "a train image by its folder, and a test image by the file"),
        ("{split}/{id}.png", {"path": "gone.png"}, "line 2: there is no image 'gone.png'"),
        ("{split}/{id}.png", {"name": "bolt."}, "line 3: the label 'bolt' is spelt 'bolt.' on line 2"),
        ("{split}/{id}.png", {"name": ""}, "line 2: the label is empty"),
        ("{split}/{id}.png", {"path": "train/10.png"}, "line 4: train/10.png stands earlier"),
        ("{split}/{id}.png", {"name": '"bolt'}, "line 2: a quote"),
    ],
)
def test_a_label_file_that_is_at_odds_stops_the_run(tmp_path, place, change, cause):
    first, *rest = write(tmp_path, place)
    tabulate(tmp_path, [first | change, *rest], "labels.csv", "file_name,label,split", "{path},{name},{split}")
    with pytest.raises(UserError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("line", ["{", "[1]", "[" * 10_000, json.dumps({"file_name": "0.png", "label": [1, 2]})])
def test_a_bad_json_line_is_named(tmp_path, line):
    write(tmp_path, "{n}.png")
    (tmp_path / "metadata.jsonl").write_text("\n" + line)
    with pytest.raises(UserError, match=r"metadata\.jsonl, line 2"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("place", "splits", "cause"),
    [
        ("{split}/{id}.png", ("training_set", "valid"), "could be classes, or else splits"),
        ("{split}/{name}/{id}.png", ("learn", "exam"), "could be exam, learn, or else .* bolt, nut, washer"),
        ("site {at}/{name}/{n}.png", ("a", "b"), "could be site 0, site 1, or else .* bolt, nut, washer"),
        ("{split}/site {at}/{name}/{n}.png", ("train", "test"), "could be site 0, site 1, or else .* bolt, nut"),
        ("{name}/{split}/{id}.png", ("training", "valid"), "a split's folder inside"),
        (os.fsdecode(b"caf\xe9") + "{name}/{n}.png", ("a", "b"), "is not UTF-8"),
    ],
)
def test_a_layout_with_two_readings_or_none_is_refused(tmp_path, place, splits, cause):
    try:
        write(tmp_path, place, splits)
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    with pytest.raises(UserError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("sites", [["abc", "abc", "abc"], ["ab", "bc", "ca"], ["ab", "bc"], ["ab", "ab", "ab", "c"]])
def test_sites_above_the_classes_are_never_learned(tmp_path, sites):
    for number, classes in enumerate(sites):
        for name in classes:
            write(tmp_path, f"plant {number}/{name}/{{n}}.png")
    with pytest.raises(UserError, match=r"could be plant 0, plant 1.* those: a, b, c.*--dataset sites"):
        load(tmp_path)


@pytest.mark.parametrize("place", ["{name}/images/{n}.png", "{name}/{name} {at}/{n}.png"])
def test_folders_within_a_class_belong_to_it(tmp_path, place):
    write(tmp_path, place)
    assert load(tmp_path).class_names == NAMES


@pytest.mark.parametrize("other", ["maple_tree", "maple-tree", "MapleTree", "maple  tree"])
def test_class_folders_that_differ_only_in_spelling_are_refused(tmp_path, other):
    for number, name in enumerate(["maple tree", other]):
        write(tmp_path, f"both/{name}/{{n}}.png")
        write(tmp_path, f"sites/plant {number}/{name}/{{n}}.png")
    for read in (load, lambda path: read_lesson(path, None, ""), lambda path: load(path.parent / "sites", "sites")):
        with pytest.raises(UserError, match="differ only in letter case or spacing"):
            read(tmp_path / "both")


def test_tiny_imagenet_as_a_folder_names_its_own_loader(tmp_path):
    write(tmp_path, "train/n0000000{number}/images/{n}.JPEG")
    tabulate(tmp_path, write(tmp_path, "val/images/{n}.JPEG"), "val/val_annotations.txt", "", "{n}.JPEG\tn00000000")
    with pytest.raises(UserError, match="--dataset tiny-imagenet"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("files_side", "setting", "side"), [(84, 128, 84), (84, 256, 84), (84, 32, 32), (300, 256, 256), (300, 84, 84)]
)
def test_miniimagenet_keeps_the_detail_of_full_size_files(tmp_path, files_side, setting, side):
    for label in miniimagenet.WORDNET_IDS[:2]:
        (tmp_path / label).mkdir()
        for at in range(3):
            toy.picture((99, 99, 99), np.random.default_rng(at), files_side).save(tmp_path / label / f"{at}.jpg")
    dataset = load_dataset("miniimagenet", tmp_path, DataSettings(image_side=setting, allow_partial=True))
    assert dataset.image_side == side and dataset.train.images.read(np.array([0])).shape == (1, side, side, 3)


@pytest.mark.parametrize("packed", [False, True])
def test_binary_cifar(tmp_path, packed):
    (folder := tmp_path / "cifar-100-binary").mkdir()
    records = [[19, row % 2, *np.repeat([row, 1, 2], 1024)] for row in range(6)]
    for name in ("train", "test"):
        np.array(records, np.uint8).tofile(folder / f"{name}.bin")
    (folder / "fine_label_names.txt").write_text("apple\nbed\n\n")
    if packed:
        shutil.make_archive(folder, "gztar", tmp_path, folder.name)
        shutil.rmtree(folder)
    dataset = load(tmp_path, "cifar100", allow_partial=True)
    assert dataset.class_names == ["apple", "bed"] and dataset.test.labels.tolist() == [0, 1] * 3
    assert dataset.train.images.read(np.array([4]))[0, 9, 9].tolist() == [4, 1, 2]
    with pytest.raises(UserError, match="2 of 100 classes"):
        load(tmp_path, "cifar100")


def test_cifar_under_its_superclasses_in_a_zip(tmp_path, expected, monkeypatch):
    monkeypatch.setattr(cifar100, "CLASSES", 3)
    monkeypatch.setattr(cifar100, "SUPERCLASSES", 2)
    write(tmp_path / "data", "{split}/metal/{name}/{id}.png")
    for split in ("train", "test"):
        shutil.move(tmp_path / "data" / split / "metal/nut", tmp_path / "data" / split / "food/nut")
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "data")
    assert content(load(archive, "cifar100", allow_partial=True)) == expected


def test_cub_in_split_class_folders(tmp_path, expected):
    write(tmp_path, "CUB_200_2011/{split}/00{number}.{name}/{id}.png")
    dataset = load(tmp_path, "cub200", allow_partial=True)
    assert dataset.class_names == NAMES and content(dataset) == expected


@pytest.mark.parametrize("name", ["cifar100", "cub200"])
@pytest.mark.parametrize(
    "files",
    [
        ["NAME/images/001.a/1.jpg"],
        ["001.a/1.jpg", "002.b/1.jpg"],
        ["NAME-matlab/train.mat"],
        ["data/train-00000-of-00001.parquet"],
        ["NAME.7z"],
        ["archive.zip"],
    ],
)
def test_a_copy_in_another_form_is_named_and_starts_no_download(tmp_path, name, files):
    for file in files:
        (path := tmp_path / file.replace("NAME", name)).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with pytest.raises(UserError, match="may belong to a copy of"):
        load(tmp_path, name)


def test_other_data_sets_do_not_hinder_a_download(tmp_path):
    write(tmp_path, "photos/{name}/{n}.png")
    (tmp_path / "cifar100").mkdir()
    (tmp_path / cub200.ARCHIVE.name).touch()
    with pytest.raises(UserError, match="a download starts"):
        load(tmp_path, "cifar100")


@pytest.mark.parametrize("with_tables", [False, True])
def test_miniimagenet_split_by_classes_is_pooled(tmp_path, with_tables):
    for label, split in zip(miniimagenet.WORDNET_IDS, ("train", "val", "test"), strict=False):
        rows = write(tmp_path, f"images/{label}{{n}}.jpg" if with_tables else f"{split}/{label}/{{n}}.jpg")
        for at, row in enumerate(rows):
            toy.picture((len(split) * 30, 9, at * 20), np.random.default_rng(at)).save(tmp_path / row["path"])
        if with_tables:
            tabulate(tmp_path, rows, f"{split}.csv", "filename,label", f"{label}{{n}}.jpg,{label}")
    dataset = load(tmp_path, "miniimagenet", allow_partial=True)
    assert dataset.class_names == ["house finch", "robin", "triceratops"]
    assert np.bincount(dataset.test.labels + 1).tolist() == [21, 2, 2, 2]
