"""A tiny stand-in for CIFAR-100 in each of its forms, with duplicates of every kind that the real one has."""

import hashlib
import pickle
import tarfile

import numpy as np
from PIL import Image

from ffscil.datasets import cifar100, rebuild_cifar100_index
from ffscil.datasets.download import Archive

NAMES = ["apple", "bed", "cup", "fox"]
COUNTS = {"train": 6, "test": 3}


def made_up():
    """By split, a list of (label, pixels)."""
    random = np.random.default_rng(0)
    train, test = (
        [(label, random.integers(0, 256, (32, 32, 3), np.uint8)) for label in range(4) for _ in range(count)]
        for count in COUNTS.values()
    )
    train[1] = train[0]  # twice in one class
    train[7] = (1, train[2][1])  # under two classes
    test[0] = train[3]  # in both splits
    test[11] = (3, train[0][1])  # all of these at once
    return {"train": train, "test": test}


def shuffled(splits, seed=1):
    random = np.random.default_rng(seed)
    return {split: [images[at] for at in random.permutation(len(images))] for split, images in splits.items()}


def write_folders(root, splits, names=NAMES, suffix="png", **saving):
    for split, images in splits.items():
        for number, (label, pixels) in enumerate(images):
            (folder := root / split / names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number:02}.{suffix}", **saving)
    return root


def planes(images):
    return np.stack([pixels.transpose(2, 0, 1).ravel() for _, pixels in images])


def write_binary(root, splits):
    root.mkdir(parents=True)
    for split, images in splits.items():
        labels = np.array([[0, label] for label, _ in images], np.uint8)
        np.hstack([labels, planes(images)]).tofile(root / f"{split}.bin")
    (root / "fine_label_names.txt").write_text("\n".join(NAMES))
    return root


def write_official(root, splits, monkeypatch, packed=True):
    members = {
        split: pickle.dumps({"data": planes(images), "fine_labels": [label for label, _ in images]})
        for split, images in splits.items()
    }
    members["meta"] = pickle.dumps({"fine_label_names": NAMES})
    (folder := root / "cifar-100-python").mkdir(parents=True)
    for name, content in members.items():
        (folder / name).write_bytes(content)
    with tarfile.open(path := root / cifar100.ARCHIVE.name, "w:gz") as archive:
        archive.add(folder, folder.name)
    monkeypatch.setattr(cifar100, "MEMBER_MD5", {name: hashlib.md5(one).hexdigest() for name, one in members.items()})
    monkeypatch.setattr(cifar100, "ARCHIVE", Archive(path.name, "", hashlib.md5(path.read_bytes()).hexdigest()))
    return path if packed else folder


def install_canonical(root, monkeypatch):
    """Writes the canonical class folders, and puts their index in the place of the shipped one."""
    for name, value in (("CLASSES", 4), ("TRAIN_IMAGES", COUNTS["train"]), ("TEST_IMAGES", COUNTS["test"])):
        monkeypatch.setattr(cifar100, name, value)
    folder = write_folders(root / "canonical", made_up())
    rebuild_cifar100_index.main([str(folder), "--out", str(root / "index.npz")])
    monkeypatch.setattr(cifar100, "INDEX_FILE", root / "index.npz")
    return folder
