"""Reading the text and TOML files that users write."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from ffscil.errors import UserError
from ffscil.io import limits

BYTE_ORDER_MARKS = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # before UTF-16, whose mark is the start of this one
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""


def decode_text(raw: bytes, encoding: str = "") -> str:
    """Decode text as its byte order mark says, or else as `encoding` says, or else as UTF-8."""
    marked = next((name for name, marks in BYTE_ORDER_MARKS.items() if raw.startswith(marks)), "")
    return raw.decode(marked or encoding or "utf-8")


def read_text(path: Path, encoding: str = "", setting: str = "", most_bytes: int = limits.TEXT_BYTES) -> str:
    """Read a text file, with \\n for every line ending. `setting` is the key with which the user names `encoding`."""
    raw = _read_bytes(path, most_bytes)
    if raw.startswith(WORKBOOK_SIGNATURES):
        raise UserError(f"{path} is a workbook or an archive, and not text. Save it as CSV or as plain text.")
    cure = "Save it as UTF-8"
    if setting:
        cure += f", or name its encoding, as in --set {setting}=cp1252 (Western European) or cp1251 (Cyrillic)"
    try:
        text = decode_text(raw, encoding).replace("\r\n", "\n").replace("\r", "\n")
    except (UnicodeError, LookupError) as error:
        raise UserError(f"Cannot read {path} as text ({error}). {cure}.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: it holds the control character NUL, which is no text. {cure}.")
    limits.require_at_most(text.count("\n"), limits.TEXT_LINES, "lines", path, "Use a part of it.")
    return text


def _read_bytes(path: Path, most: int) -> bytes:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            # A pipe has no size, so the reading is bounded too.
            raw = file.read((size or most) + 1) if size <= most else b""
    except ValueError as error:  # a NUL character in the name
        raise UserError(f"{str(path)!r} cannot be the name of a file. Correct it.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give the path of a file that you may read.") from error
    if max(size, len(raw)) > most:
        raise UserError(f"{path} is larger than the limit of {most // limits.MEGABYTE} MB. Is it the right file?")
    return raw


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file. A mistake is named with its line."""
    text = read_text(path, most_bytes=limits.TOML_BYTES)
    try:
        return parse_toml(text, path)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        cure = "Correct the file and try again."
        if "\\" in line:
            cure = "Put text with backslashes between 'single quotes'."
        elif "=" not in line and "[" not in line:
            cure = "Write it as key = value, or put # in front if it is a title."
        # The line is shown with its escapes, since the cause may be invisible, as a no-break space is.
        raise UserError(f"Cannot read {path} as TOML: {error} in {line[:200]!r}. {cure}") from error


def parse_toml(text: str, where: object) -> dict[str, Any]:
    """Parse TOML within the limits. Any other mistake raises `tomllib.TOMLDecodeError`."""
    too_deep = UserError(f"{where} has more than {limits.NESTING} levels of nesting. Correct its brackets and keys.")
    # A long dotted key would exhaust the parser's memory, so it is looked for first.
    if re.search(rf"^[ \t\[]*+(?:{KEY_PART}\.){{{limits.NESTING}}}", text, re.MULTILINE):
        raise too_deep
    longest = max(map(len, re.findall(r"\w+", text, re.ASCII)), default=0)
    limits.require_at_most(longest, limits.TOML_WORD, "characters in one key or number", where, "Shorten it.")
    try:
        content = tomllib.loads(text)
        depth = max(map(_depth, content.values()), default=0)
    except RecursionError:
        raise too_deep from None
    if depth > limits.NESTING:
        raise too_deep
    return content


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
