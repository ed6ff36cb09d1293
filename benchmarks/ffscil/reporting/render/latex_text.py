"""Users' text in LaTeX. Whatever it contains, it stays text."""

import re
import unicodedata

from ffscil.reporting.render.table import TIE, Name

SPECIAL = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*"},  # at the start of a row, \\ would take them as its argument
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    TIE: r"$\dagger$",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    "\N{GREEK SMALL LETTER ETA}": r"$\eta$",
    "\N{LATIN SMALL LETTER SHARP S}": r"\ss{}",
    "\N{LATIN SMALL LETTER O WITH STROKE}": r"\o{}",
}
ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0308": '"',
    "\u030a": "r",
    "\u030c": "v",
    "\u0327": "c",
}


def _letter(letter: str) -> str:
    if letter in SPECIAL or (letter.isascii() and letter.isprintable()):
        return SPECIAL.get(letter, letter)
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{base}}}"
    return f"{{[}}U+{ord(letter):04X}{{]}}"  # pdfLaTeX has no glyph for it, and would stop


def escape(text: str) -> str:
    escaped = "".join(map(_letter, unicodedata.normalize("NFC", " ".join(text.split()))))
    return re.sub("-(?=-)", "-{}", escaped)


def flowing(text: str) -> str:
    """Escape running text, and let its long names and paths break, preferably after a sign."""
    words = [
        re.findall(r"[^/,._=]{1,24}[/,._=]*|[/,._=]+", word) if len(word) > 24 else [word] for word in text.split()
    ]
    return " ".join(r"\allowbreak{}".join(map(escape, parts)) for parts in words)


def citation(name: Name) -> str:
    """Cite the name's papers. The file must define \\citep, which natbib has and plain LaTeX lacks."""
    return rf"\citep{{{','.join(name.cites)}}}" if name.cites else ""


def label(kind: str, name: str) -> str:
    """Make the label of a float or a section, so that the table `table1a_strict` is tab:table1a-strict."""
    key = re.sub(r"[^A-Za-z0-9]", lambda found: "-" if found[0].isascii() else f"{ord(found[0]):x}", name)
    return f"{kind}:{key}"


def unnumbered(title: str) -> str:
    """Cut the UOPP paper's number off a title such as "Table 1(a): accuracy", since LaTeX numbers floats anew."""
    return re.sub(r"^(?:Tables?|Figure) [^:]+: (.)", lambda found: found[1].upper(), title)
