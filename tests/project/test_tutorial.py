"""The tutorial's own code and commands, and the page of shared parts."""

import ast
import csv
import inspect
import json
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest

import tex
import toy
from ffscil.cli.main import build_parser
from ffscil.io.paths import package_dir
from ffscil.runs.results import read_records
from paths import ROOT

DOCS = ROOT / "docs"
PAGE = (DOCS / "tutorial.md").read_text()
# The page's commands stay as they are, and these words follow them. A later flag replaces an earlier one.
SMALL = {
    "backbone.size": 28,
    "split.base_images": 8,
    "split.test_images": 8,
    "federation.base_rounds": 3,
    "federation.rounds": 1,
    "federation.clients_per_round": 3,
    "federation.client_images": 8,
}
ON_DIGITS = ["--dataset", "digits", *toy.flags(SMALL)]


def commands():
    lines = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("ffscil ")]


def in_small_form(words):
    if words[0] == "check":
        return words
    if "lora.json" not in words:
        return [*words, *ON_DIGITS]
    return [*words, *ON_DIGITS, *(["--trials", "2"] if words[0] == "tune" else ["--seeds", "0"])]


def save_the_files(folder):
    for name, text in re.findall(r"Save this as `(\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.S):
        (folder / name).write_text(text)


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_the_page_has_every_step_in_commands_that_parse():
    assert [words[0] for words in commands()[:4]] == ["check", "tune", "sweep", "report"]
    for words in commands():
        assert build_parser().parse_args(words).plugin == ["centred.py"]


@pytest.mark.hub
def test_the_tutorial_gives_a_table_and_a_figure_with_the_readers_row(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_the_files(tmp_path)
    for words in commands():
        code, out, err = cli(*in_small_form(words))
        assert code == 0, f"{shlex.join(words)}\n{out}\n{err}"

    for folder, choice, trials in (("report", "tuned.json", 8), ("report-lora", "lora.json", 2)):
        tuned = json.loads(Path(choice).read_text())
        assert len(tuned["trials"]) == trials and ("rate" in tuned["settings"]) == (choice == "lora.json")
        rows = rows_of(f"{folder}/table1a_strict.csv")
        assert rows[-1]["Method"] == "Centred" and float(rows[-1]["Avg"]) > 30  # chance is under 20
        assert f"Centred was tuned in {trials} trials" in rows[0]["Notes"]
    named = re.findall(r"^\| `(\S+)` \|", PAGE, re.M)
    assert len(named) == 5 and all(Path("report", name).stat().st_size for name in named)
    assert "Centred" in Path("report/table1a_strict.tex").read_text()
    assert Path("report-bonus/bonus_strict.pdf").stat().st_size

    records = [record for record in read_records(Path("results/local")) if record.method == "centred"]
    trains = {
        (record.settings["method.adapt"], any(exchange.losses for exchange in record.exchanges)) for record in records
    }
    assert trains == {(False, False), (True, True)}

    # The reference rows are of CIFAR-100, so they join only under the page's very command, which needs no data.
    assert cli(*commands()[3], "--out", "as-written")[0] == 0
    averages = {row["Method"]: row["Avg"] for row in rows_of("as-written/table1a_strict.csv")}
    assert list(averages)[-1] == "Centred" and averages.pop("Centred") == "-"
    assert float(averages["Fed-NCM [ref]"]) > 60 and float(averages["UOPP [ref]"]) > 60

    tables = [Path(folder, "table1a_strict.tex") for folder in ("report", "report-lora", "as-written")]
    if shutil.which("pdflatex"):  # CI installs it
        assert tex.compile_tables([*tables, Path("report-bonus/bonus_strict.tex")], tmp_path) == []


def public_parts(path):
    """Each name that the module defines, with a function's arguments."""
    parts = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            rest = [f"*{node.args.vararg.arg}"] if node.args.vararg else []
            parts[node.name] = ", ".join([*(argument.arg for argument in node.args.args), *rest])
        elif isinstance(node, ast.ClassDef):
            parts[node.name] = None
        elif isinstance(node, ast.Assign) and "TypeVar(" not in ast.unparse(node):
            parts |= dict.fromkeys(name.id for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name))
        elif isinstance(node, ast.AnnAssign):
            parts[node.target.id] = None
        elif isinstance(node, ast.ImportFrom) and not node.level:  # `import name as name` passes on one of the core
            for name in (one.name for one in node.names if one.asname == one.name):
                parts[name] = ", ".join(inspect.signature(getattr(import_module(node.module), name)).parameters)
    return {name: arguments for name, arguments in parts.items() if not name.startswith("_")}


def test_the_page_of_shared_parts_names_them_all_and_nothing_else():
    sections = dict(re.findall(r"^### (\w+)\n(.*?)(?=^#|\Z)", (DOCS / "shared-parts.md").read_text(), re.S | re.M))
    modules = {path.stem: path for path in package_dir("ffscil.methods.shared").glob("[!_]*.py")}
    assert sections.keys() == modules.keys()
    for module, path in modules.items():
        first_cells = " ".join(re.findall(r"^\| (`.*?) \|", sections[module], re.M))
        listed = dict(re.findall(r"`(\w+)(?:\((.*?)\))?`", first_cells))
        parts = public_parts(path)
        assert listed.keys() == parts.keys(), module
        functions = {name: arguments for name, arguments in parts.items() if arguments is not None}
        assert {name: listed[name] for name in functions} == functions
