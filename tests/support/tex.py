"""Compiling generated tables. `python tests/tex.py FOLDER` checks every table below a folder."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# ICLR's text block is 5.5 by 9 inches.
PREAMBLE = r"""\documentclass{article}
\usepackage{booktabs,graphicx,amssymb}
\setlength{\textwidth}{5.5in}\setlength{\textheight}{9in}\setlength{\topmargin}{-0.5in}
\begin{document}
"""


def compile_tables(paths, folder):
    """The log's errors, overfull boxes and floats that exceed the page."""
    assert paths
    body = "".join(path.read_text() + "\\clearpage\n" for path in paths)
    (folder / "tables.tex").write_text(PREAMBLE + body + r"\end{document}")
    subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "tables.tex"], cwd=folder, capture_output=True
    )
    log = (folder / "tables.log").read_text(errors="replace")
    assert (folder / "tables.pdf").exists(), log[-900:]
    return re.findall(r"^(?:!|Overfull|.*Float too large).*", log, re.M)


def check_report(folder, table, figure):
    """The named files are there, and where there is a TeX engine, every table compiles."""
    assert all((folder / name).stat().st_size for name in (f"{table}.csv", f"{table}.tex", f"{figure}.png"))
    if shutil.which("pdflatex"):
        assert compile_tables(sorted(folder.glob("*.tex")), folder) == []


if __name__ == "__main__":
    tables = sorted(Path(sys.argv[1]).rglob("*.tex"))
    with tempfile.TemporaryDirectory() as scratch:
        problems = compile_tables(tables, Path(scratch))
    print("\n".join([*problems, f"{len(tables)} tables compiled, with {len(problems)} problems"]))
    sys.exit(bool(problems))
