"""The readers that a pack's ONNX script carries run with little installed, and on an older Python."""

import sys
import warnings

import pytest
from PIL import Image

from ffscil.images import formats
from ffscil.images.decoding import UnreadableImage, decode
from ffscil.images.listing import find_images


def test_they_need_only_the_warnings_module_of_python_3_10(tmp_path, monkeypatch):
    Image.new("RGB", (8, 8), (1, 2, 3)).save(path := tmp_path / "no suffix", "png")
    catch_warnings = warnings.catch_warnings
    with monkeypatch.context() as older:
        older.setattr(warnings, "catch_warnings", lambda *, record=False: catch_warnings(record=record))
        assert find_images([str(tmp_path)]) == ([str(path)], []) and decode(path, 4)[0, 0].tolist() == [1, 2, 3]


def test_without_the_heif_reader_a_heic_file_names_it(tmp_path, monkeypatch):
    formats._formats()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    monkeypatch.setattr(formats, "_formats", formats._formats.__wrapped__)
    (path := tmp_path / "photo.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(20))
    with pytest.raises(UnreadableImage, match="pip install pillow-heif"):
        decode(path, 4)
