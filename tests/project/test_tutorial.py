"""The tutorial's own code and commands."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import tex
import toy
from ffscil.cli.main import build_parser
from ffscil.runs import reference
from ffscil.runs.results import read_records
from paths import ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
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
    # The reference rows are of CIFAR-100, so runs on the digits stand in for them.
    monkeypatch.setattr(reference, "reference_folder", lambda: tmp_path / "reference")
    stand_ins = ["--methods", "teen", "--seeds", "0,1,2", "--results", "reference", *ON_DIGITS]
    assert cli("sweep", "table1", "--profile", "laptop", *stand_ins)[0] == 0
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

    averages = {row["Method"]: row["Avg"] for row in rows_of("report/table1a_strict.csv")}
    assert float(averages["TEEN [ref]"]) > 30

    *ablated, whole = rows_of("report-parts/parts_strict.csv")
    assert (whole["Avg"], float(whole["Gap"])) == (averages["Centred"], 0)
    assert [(row["Centring"], row["Bonus"]) for row in ablated] == [("no", "yes"), ("yes", "no")]
    for row in ablated:
        assert row["Avg"] != whole["Avg"]
        assert float(row["Gap"]) == pytest.approx(float(whole["Avg"]) - float(row["Avg"]), abs=0.02)

    tables = [Path(folder, "table1a_strict.tex") for folder in ("report", "report-lora")]
    tables.append(Path("report-parts/parts_strict.tex"))
    if shutil.which("pdflatex"):  # CI installs it
        assert tex.compile_tables([*tables, Path("report-bonus/bonus_strict.tex")], tmp_path) == []
