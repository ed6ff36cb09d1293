"""Reading the text and TOML files that users write.

One is a title above the first key. The other is a string with backslashes that are no escapes, as in a Windows path.
"""

import re
import tomllib
from collections.abc import Collection
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ffscil.errors import UserError
from ffscil.io import limits
from ffscil.io.console import say


def decode_text(raw: bytes, encoding: str = "") -> str:
    """Text as editors and spreadsheets save it: UTF-8, UTF-16 with its mark, or else `encoding` or Windows-1252."""
    if encoding and b"\0" in raw:  # UTF-16 or UTF-32, which without a mark may pass for UTF-8
        return raw.decode(encoding).removeprefix("\ufeff")
    if raw[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return raw.decode("utf-16")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode(encoding or "cp1252")


def read_text(path: Path, encoding: str = "", setting: str = "", most_bytes: int = limits.TEXT_BYTES) -> str:
    """The file's text, with \\n for every line ending. `setting` is the key with which the user names `encoding`."""
    raw = _read_bytes(path, most_bytes)
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or an archive, and not text. Save it as CSV or as plain text.")
    cure = "Save it as UTF-8"
    if setting:
        cure += f", or name its encoding, as in --set {setting}=cp1251"
    try:
        text = decode_text(raw, encoding)
    except (UnicodeError, LookupError) as error:
        raise UserError(f"Cannot read {path} as text ({error}). {cure}.") from error
    if text.count("\0") > len(text) // 10:  # as in UTF-16 without its mark
        raise UserError(f"Cannot read {path} as text, since many of its bytes are zero. {cure}.")
    if not encoding and not raw.isascii() and text.encode("cp1252", "replace") == raw:
        sample = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)
        say(
            f"Note: {path} is not UTF-8, so it was read as Windows-1252, which gives '{sample and sample[0]}'. "
            f"Are those the wrong letters? {cure}."
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    limits.require_at_most(text.count("\n"), limits.TEXT_LINES, "lines", path, "Use a part of it.")
    return text


def _read_bytes(path: Path, most: int) -> bytes:
    try:
        raw = b""
        if path.stat().st_size <= most:
            with path.open("rb") as file:
                # A pipe has no size, so the reading is bounded too.
                raw = file.read((path.stat().st_size or most) + 1)
        if max(path.stat().st_size, len(raw)) > most:
            raise UserError(f"{path} is larger than the limit of {most // limits.MEGABYTE} MB. Is it the right file?")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give the path of a file that you may read.") from error
    return raw


# A string that is never closed matches too, which keeps the search linear in time.
STRING_OR_COMMENT = re.compile(
    r'''"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'''
    r"""|'''(?:[^']|'(?!''))*+'{0,5}"""
    r'|"(?:[^"\\\n]|\\[^\n])*+"?'
    r"|'[^'\n]*'?"
    r"|#[^\n]*",
    re.DOTALL,
)
# It starts with a drive, a server, a dot or a tilde, or it ends in a file's suffix.
WINDOWS_PATH = re.compile(r"([A-Za-z]:|\\|\.\.?|~)\\.*|[^$]*\.[A-Za-z]{2,12}")


def read_toml(path: Path) -> dict[str, Any]:
    """One of the package's own files. Those of users go through `read_user_toml`."""
    try:
        return tomllib.loads(decode_text(path.read_bytes()))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"Cannot read {path} as TOML: {error}. Correct the file and try again.") from error


def read_user_toml(path: Path, keys: Collection[str], setting_names: Collection[str] = ()) -> dict[str, Any]:
    """A line on top is no title if it resembles one of the file's `keys`, or gives a value to a setting's name."""
    text = read_text(path, most_bytes=limits.TOML_BYTES)
    _check_size(text, path)
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(text)
    try:
        return parse_toml(_without_title(text, path, keys, setting_names), path)
    except tomllib.TOMLDecodeError as error:
        # The line is shown with its escapes, since the cause may be invisible, as a no-break space is.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        shown = f" in {line[:200]!r}" if line else ""
        hint = " Put text with backslashes between 'single quotes'." if "\\" in line else ""
        raise UserError(f"Cannot read {path} as TOML: {error}{shown}. Correct the file and try again.{hint}") from error


def parse_toml(text: str, where: object) -> dict[str, Any]:
    """Raises `tomllib.TOMLDecodeError` for a mistake other than a lone backslash."""
    _check_size(text, where)
    return tomllib.loads(STRING_OR_COMMENT.sub(lambda found: _with_backslashes_mended(found[0]), text))


def _check_size(text: str, where: object) -> None:
    """Before parsing, since deep nesting exhausts the parser's stack, and long dotted keys its memory."""
    skeleton = STRING_OR_COMMENT.sub("text", text)
    depth = deepest = 0
    for bracket in re.findall(r"[\[\]{}]", skeleton):
        depth = depth + 1 if bracket in "[{" else max(depth - 1, 0)
        deepest = max(deepest, depth)
    dotted = re.findall(r"[\w-]++(?:[ \t]*+\.[ \t]*+[\w-]++)*+", skeleton)
    deepest = max([deepest, *(key.count(".") + 1 for key in dotted)])
    limits.require_at_most(deepest, limits.NESTING, "levels of nesting", where, "Correct its brackets and keys.")
    longest = max(map(len, re.findall(r"\w+", skeleton)), default=0)
    limits.require_at_most(longest, limits.TOML_WORD, "characters in one key or number", where, "Shorten it.")


def _with_backslashes_mended(token: str) -> str:
    """A string that the standard refuses for its backslashes is taken as typed, and a path in it gets slashes."""
    if not (token.startswith('"') and token.endswith('"') and "\\" in token) or token.startswith('"""'):
        return token
    with suppress(tomllib.TOMLDecodeError):
        tomllib.loads(f"value = {token}")
        return token
    backslash = "/" if WINDOWS_PATH.fullmatch(token[1:-1]) else "\\\\"
    return re.sub(r'\\(?!")', lambda _: backslash, token)


def _without_title(text: str, path: Path, keys: Collection[str], setting_names: Collection[str]) -> str:
    """The title's lines become empty, so that messages still count lines rightly."""
    lines = text.split("\n")
    for at, line in enumerate(lines):
        words = line.partition("#")[0].strip()
        is_underline = set(words) == {"="}
        if ("=" in words or "[" in words) and not is_underline:
            return "\n" * at + "\n".join(lines[at:])
        if words and _may_be_a_key(words, keys, setting_names):
            raise UserError(
                f"Cannot read {path} as TOML: line {at + 1} has no '=' after its key. Write it as key = value, or put "
                "# in front if it is a title."
            )
        if at >= limits.TITLE_LINES:
            break
    return text


def _may_be_a_key(line: str, keys: Collection[str], setting_names: Collection[str]) -> bool:
    found = re.search(r"(\w[\w.-]*)[\"']?\s*(.*)", line)
    if not found:
        return False
    word, rest = found.groups()
    if get_close_matches(word.lower(), keys, cutoff=0.75):
        return True
    has_value = bool(re.match(r"""[:"'{\d]|true$|false$""", rest))
    is_spelt_as_a_key = word.islower() and word.isascii()
    return has_value and (is_spelt_as_a_key or word.lower().rpartition(".")[2] in setting_names)
