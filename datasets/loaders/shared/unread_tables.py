"""Noticing files that may hold the images' labels and were not read, so that folders never stand in for labels."""

import codecs
import os
import re
import sys
import zipfile
import zlib
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from urllib.parse import unquote

from ffscil.errors import UserError
from ffscil.images.cache import printable
from ffscil.images.listing import SUFFIXES as IMAGE_SUFFIXES

from .label_files import is_label_file
from .label_tables import LABEL_SUFFIXES
from .manifest import TABLE_SUFFIXES

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".ods")  # zip archives of XML
SUFFIXES = (
    *LABEL_SUFFIXES,
    *WORKBOOK_SUFFIXES,
    *(".txt", ".tab", ".lst", ".ndjson", ".manifest", ".xml", ".yaml", ".yml", ".xls", ".cls"),
    *(".arrow", ".feather", ".pkl", ".pickle", ".db", ".sqlite"),
)
SAMPLE_BYTES = 8_000_000
MANY_NAMES = 10  # a README may show fewer as examples
BYTE_ORDER_MARKS = codecs.BOM_UTF8 + codecs.BOM_UTF16
# A word in ASCII, with the suffix if it is an image's. So a table's encoding and separators make no difference.
WORD = re.compile(rf"[a-z0-9_]*+(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})|[a-z0-9_]++")


def _sample(path: str) -> bytes:
    """Read the start of a table of any format, in a form in which its cells can be searched."""
    if path.lower().endswith(".parquet"):
        from pyarrow import ArrowException, parquet

        with suppress(ArrowException, OSError), open(path, "rb") as file:
            rows = next(parquet.ParquetFile(file).iter_batches(1000), None)
            return str(rows.to_pydict()).encode()[:SAMPLE_BYTES] if rows else b""
    if path.lower().endswith(WORKBOOK_SUFFIXES):
        with suppress(zipfile.BadZipFile, zlib.error, RuntimeError), zipfile.ZipFile(path) as workbook:
            parts = [name for name in workbook.namelist() if re.search(r"(Strings|sheet\d|content)\.xml$", name)]
            return b" ".join(workbook.open(name).read(SAMPLE_BYTES) for name in parts[:10])
    with open(path, "rb") as file:
        return file.read(SAMPLE_BYTES)


def _words(text: str) -> list[str]:
    return WORD.findall(text.lower())


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _last_words(names: Iterable[str]) -> Counter[str]:
    return Counter(word for name in names for word in _words(name)[-1:])


class ImageNames:
    """The names of some images, to be looked for in the files beside them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = sorted(paths)

    @cached_property
    def _names(self) -> Counter[str]:
        return _last_words(map(os.path.basename, self._paths))

    @cached_property
    def _sidecar_stems(self) -> set[str]:
        return {*map(_stem, self._paths), *map(os.path.basename, self._paths)}

    def has_sidecar(self, path: str) -> bool:
        """Say whether a file is named after one image, as 7.xml or 7.jpg.json is, and so describes only that one."""
        return _stem(path) in self._sidecar_stems and not is_label_file(path)

    def are_in(self, table: str) -> bool:
        """Say whether a file names many of the images, or most of those in its own folder and below."""
        text = _sample(table).replace(b"\0", b"").decode("latin-1")  # without its zeros, UTF-16 reads as ASCII
        words = Counter(_words(re.sub(r"\\u[0-9a-f]{4}", " ", unquote(text))))
        folder = os.path.join(os.path.dirname(table), "")
        start, stop = (bisect(self._paths, folder + ending) for ending in ("", chr(sys.maxunicode)))
        near = self._paths[start:stop] or self._paths
        by_name, by_stem = (words & self._names).total(), 0
        # Stems alone are weaker evidence, since any table of numbers has those of 1.png and 2.png.
        if words.total() > (half := max(len(near) / 2, 1)):
            by_stem = (words & _last_words(map(_stem, near))).total()
        return by_name >= MANY_NAMES or max(by_name, by_stem) > half


def _is_empty_export(path: str) -> bool:
    """Recognise an export that failed, whatever its name: a table with nothing in it, or only a header."""
    if not path.lower().endswith(LABEL_SUFFIXES):
        return False
    content = _sample(path).replace(b"\0", b"").lstrip(BYTE_ORDER_MARKS)
    if path.lower().endswith(TABLE_SUFFIXES):
        return sum(bool(line.strip(b' \t,;"')) for line in content.splitlines()) <= 1
    return b"".join(content.split()) in (b"", b"[]", b"{}")


def require_no_unread_table(files: Sequence[str], images: Sequence[str]) -> None:
    """Stop if these files may hold the labels of the `images`, which only their folders label."""
    names = ImageNames(images)
    tables = [path for path in files if images and path.lower().endswith(SUFFIXES)]
    sidecars = [path for path in tables if names.has_sidecar(path)]
    if len(sidecars) >= MANY_NAMES or len(sidecars) > len(images) / 2:
        raise UserError(
            printable(
                f"{len(sidecars)} files are each named after an image, as {sidecars[0]} is. Labels in that form are "
                "not read, so the folders may not be the classes. If these files hold the labels, gather them in a "
                "labels.csv, with the columns file_name and label. If the folders are the classes, move these files "
                "out of the data."
            )
        )
    for path in (path for path in tables if not names.has_sidecar(path)):
        if _is_empty_export(path):
            raise UserError(printable(f"{path} has no rows. Fill it, or remove it if the folders are the classes."))
        if names.are_in(path):
            raise UserError(
                printable(
                    f"{path} names the images, and gives them no labels in a form that can be read, so their folders "
                    "may not be their classes. If it holds the labels, save it as labels.csv, with the columns "
                    "file_name and label and with paths from its own folder. If the folders are the classes, move it "
                    "out of the data."
                )
            )
