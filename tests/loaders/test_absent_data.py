import pytest

from ffscil.errors import UserError
from ffscil.images.dataset import DataAbsent, load_dataset, may_download


@pytest.fixture(autouse=True)
def without_downloads():
    before = may_download.set(False)
    yield
    may_download.reset(before)


@pytest.mark.parametrize("name", ["cifar100", "cub200", "imagenet-r", "tiny-imagenet", "miniimagenet", "folder"])
def test_a_data_set_that_the_default_folder_lacks_is_absent(name, tmp_path, monkeypatch):
    monkeypatch.setenv("FFSCIL_DATA", str(tmp_path / "nothing"))
    with pytest.raises(DataAbsent):
        load_dataset(name, None)


def test_a_named_folder_without_a_data_set_that_cannot_be_downloaded_is_a_mistake(tmp_path):
    with pytest.raises(UserError, match="There is no miniImageNet") as refusal:
        load_dataset("miniimagenet", tmp_path)
    assert not isinstance(refusal.value, DataAbsent)


def test_a_damaged_copy_is_not_absent(tmp_path, monkeypatch):
    monkeypatch.setenv("FFSCIL_DATA", str(tmp_path))
    (tmp_path / "cifar-100-python.tar.gz").write_bytes(b"cut short")
    with pytest.raises(UserError, match="checksum") as refusal:
        load_dataset("cifar100", None)
    assert not isinstance(refusal.value, DataAbsent)
