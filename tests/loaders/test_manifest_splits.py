"""A manifest's split column takes the names that a split's folder may have."""

import pytest

from ffscil.datasets.shared.manifest import read_manifest
from ffscil.errors import UserError


def split_of(folder, name):
    (folder / "a.png").touch()
    (folder / "manifest.csv").write_text(f"path,label,split\na.png,cat,{name}\n")
    return read_manifest(folder / "manifest.csv")[0].split


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", ["train", "TRAINING", "training_set", "Training Data", "train2017"]),
        ("test", ["Test", "test_set", "testImages"]),
        ("val", ["valid", "dev", "eval", "holdout", "val2017"]),
    ],
)
def test_the_usual_names_of_a_split(tmp_path, split, names):
    assert {split_of(tmp_path, name) for name in names} == {split}


@pytest.mark.parametrize("name", ["trainval", "train_station", "1", ""])
def test_any_other_is_named(tmp_path, name):
    with pytest.raises(UserError, match=f"line 2: the split is '{name}'"):
        split_of(tmp_path, name)
