"""The committed runs in results/reference. No other test reads them."""

import csv

import pytest

from ffscil import registry
from ffscil.reporting.render.document import Document
from ffscil.reporting.sources.collect import collect
from ffscil.runs.results import read_records
from ffscil.sweeps.experiment import Request, load_experiment
from ffscil.tracking.content import curve_id
from paths import ROOT

REFERENCE = ROOT / "results/reference"
SHARED = {"federation.few_shot_images": "shared"}


@pytest.fixture(scope="module")
def records():
    return read_records(REFERENCE)


def test_the_committed_rows_need_no_data_and_no_results(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Document, "add_plot", lambda *_: None)
    words = ["table1", "--profile", "laptop", "--methods", "uopp,teen", "--seeds", "0,1,2", "--reference"]
    words += ["--set", "federation.few_shot_images=shared"]
    assert "6 in the reference, 0 done, 0 to do" in cli("sweep", *words, "--dry-run")[1]  # or the sweep would download
    code, _, said = cli("sweep", *words)
    assert code == 0 and "nothing to do" in said and not any(tmp_path.iterdir())
    assert cli("report", *words, "--out", "out")[0] == 0

    with (tmp_path / "out/table1a_strict.csv").open() as file:
        joined = {row["Method"]: row["Avg"] for row in csv.DictReader(file)}
    lines = (ROOT / "reports/reference/table1-shared/table1a_strict.md").read_text().splitlines()
    header, *rows = ([cell.strip(" *†") for cell in line.split("|")[1:]] for line in lines if line.startswith("|"))
    committed = {row[0]: row[header.index("Avg")] for row in rows}
    assert joined == {f"{name} [ref]": committed[name] for name in ("UOPP", "TEEN", "Fed-NCM")}


def test_a_method_has_8_stored_trials_or_says_that_it_is_untuned():
    stored = REFERENCE / "tuning"
    methods = [entry.info for entry in registry.built_in_methods().values()]
    lacking = {m.name for m in methods if m.grid and len(list(stored.glob(f"{m.name}_cifar100_laptop_*"))) < 8}
    assert lacking == {method.name for method in methods if "laptop" in method.untuned_in}


@pytest.mark.parametrize(
    ("experiment", "profile", "overrides"),
    [
        ("table1", "laptop", SHARED),
        ("ablation", "laptop", SHARED),
        ("shot-rules", "laptop", {}),
        (f"{REFERENCE}/vit-b.toml", "paper", {}),
    ],
    ids=["table1", "ablation", "shot-rules", "vit-b"],
)
def test_wandbs_curves_are_the_rows_of_the_reference_tables(records, experiment, profile, overrides):
    request = Request(experiment, load_experiment(experiment), profile, overrides=overrides)
    rows = [list(entry.records.values()) for entry in collect(request, records, {})[0] if entry.records]
    curves = {record.run: curve_id(record) for record in records}
    assert rows
    for row in rows:
        assert {run for run, curve in curves.items() if curve == curves[row[0].run]} == {record.run for record in row}
