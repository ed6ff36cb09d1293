"""Archives as programs write them, and the limits on archives, folders and images."""

import io
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import tifffile

import toy
from ffscil.datasets.shared import archives
from ffscil.errors import UserError
from ffscil.images import listing
from ffscil.images.dataset import load_dataset
from ffscil.images.decoding import decode
from ffscil.settings import DataSettings


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FFSCIL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def load(path, **settings):
    return load_dataset("folder", path, DataSettings(image_side=32, **settings))


def png(seed):
    toy.picture((99, 99, 99), np.random.default_rng(seed)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def pack(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name, content in members.items():
                entry = tarfile.TarInfo(name)
                if isinstance(content, tuple):
                    (entry.type, entry.linkname), content = content, b""
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return path


@pytest.mark.parametrize(
    ("names", "written", "setting"),
    [
        (["café", "über", "猫"], None, ""),
        (["café", "über", "猫"], "utf-8", ""),
        (["café", "über"], "cp437", "cp437"),
        (["болт", "гайка"], "cp866", "cp866"),
    ],
)
@pytest.mark.parametrize("slash", ["/", "\\"])
def test_names_in_a_zip(tmp_path, names, written, setting, slash):
    # zipfile flags every name that is not ASCII, so the others are put in afterwards.
    stand_ins = [letter * len(name.encode(written)) for letter, name in zip("XYZ", names, strict=False) if written]
    members = [f"{name}{slash}{at}.png" for name in stand_ins or names for at in range(2)]
    path = pack(tmp_path / "a.zip", {name: png(seed) for seed, name in enumerate(members)})
    for stand_in, name in zip(stand_ins, names, strict=False):
        path.write_bytes(path.read_bytes().replace((stand_in + slash).encode(), (name + slash).encode(written)))
    assert load(path, encoding=setting).class_names == names
    if setting:
        with pytest.raises(UserError, match=r"not UTF-8.*data\.encoding"):
            load(path)


@pytest.mark.parametrize(("offset", "value", "cause"), [(8, 1, "needs a password"), (10, 9, "with deflate64")])
def test_a_zip_that_python_cannot_read_is_named(tmp_path, cache, offset, value, cause):
    content = bytearray(pack(tmp_path / "a.zip", {"a/0.png": b"x"}).read_bytes())
    struct.pack_into("<H", content, content.index(b"PK\1\2") + offset, value)
    (tmp_path / "a.zip").write_bytes(content)
    with pytest.raises(UserError, match=f"{cause}.*Unpack it yourself"):
        load(tmp_path / "a.zip")
    assert not cache.exists()


@pytest.mark.parametrize("suffix", [".zip", ".tgz"])
@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"a/zeros": bytes(3_000_000)}, "would unpack to more than its limit of 1 MB"),
        ({f"a/{at}": b"" for at in range(21)}, "more entries than the limit of 20"),
        ({"a/" * 2000 + "b": b""}, "deeper than the limit of 50"),
    ],
)
def test_an_archive_past_a_limit_writes_nothing(tmp_path, cache, monkeypatch, suffix, members, cause):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 10**6)
    monkeypatch.setattr(archives, "ENTRY_LIMIT", 20)
    with pytest.raises(UserError, match=cause):
        load(pack(tmp_path / f"a{suffix}", members))
    assert not cache.exists()


def test_a_tar_header_past_the_limit_is_not_read(tmp_path):
    with pytest.raises(UserError, match="header is larger than the limit"):
        load(pack(tmp_path / "a.tgz", {"a" * 2_000_000: b""}))


def test_links_within_a_tar_are_followed(tmp_path):
    members = {"./a/0.png": png(0), "a/1.png": png(1), "b/0.png": png(2), "b/1.png": png(3)}
    members |= {"a/2.png": (tarfile.LNKTYPE, "a/0.png"), "b/2.png": (tarfile.SYMTYPE, "1.png")}
    assert load(pack(tmp_path / "a.tgz", members)).originals.tolist() == [0, 1, 0, 3, 4, 4]


@pytest.mark.parametrize("after", [{}, {"up/a.png": b"x"}, {"up/link": (tarfile.SYMTYPE, "x")}])
def test_nothing_is_written_through_a_link(tmp_path, cache, after):
    (outside := tmp_path / "outside").mkdir()
    with pytest.raises(UserError, match=r"leave its folder|Cannot unpack"):
        load(pack(tmp_path / "a.tgz", {"up": (tarfile.SYMTYPE, str(outside))} | after))
    assert not list(outside.iterdir()) and not [path for path in cache.glob("unpacked/*") if path.is_dir()]


@pytest.mark.parametrize("name", ["a.zip", "a.tgz", "a.7z"])
def test_a_cut_or_unknown_archive_is_named(tmp_path, name):
    path = pack(tmp_path / name, {"a/0.png": png(0)})
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(UserError, match=r"[Uu]npack it yourself"):
        load(path)


def test_folders_past_a_limit_are_refused(tmp_path, monkeypatch):
    (tmp_path / "deep").joinpath(*"a" * 60).mkdir(parents=True)
    with pytest.raises(UserError, match="deeper than the limit of 50"):
        load(tmp_path / "deep")

    (tmp_path / "30").mkdir()
    for level in reversed(range(30)):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    with pytest.raises(UserError, match="more often than the limit of 100"):
        load(tmp_path / "0")

    monkeypatch.setattr(listing, "FILE_LIMIT", 9)
    with pytest.raises(UserError, match="more files and folders than the limit of 9"):
        load(toy.write_folders(tmp_path / "many", list("ab"), train=3, test=1))


@pytest.mark.parametrize(("side", "dtype"), [(10_001, "f8"), (100_000, "u1")])
def test_an_image_is_refused_by_the_size_in_its_header(tmp_path, side, dtype):
    tifffile.imwrite(path := tmp_path / "a.tif", np.zeros((2, 2), dtype))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[tag].overwrite(side)
    with pytest.raises(UserError, match="more than 100,000,000 pixels"):
        decode(path, 32)
