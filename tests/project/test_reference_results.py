"""The committed runs in results/reference. No other test reads them."""

import csv

import pytest

from ffscil import registry
from ffscil.datasets.download import Archive
from ffscil.protocol.metrics import average
from ffscil.reporting.render.document import Document
from ffscil.reporting.sources.collect import collect
from ffscil.runs.balance import is_balanced
from ffscil.runs.results import read_records
from ffscil.sweeps.experiment import Request, load_experiment
from ffscil.sweeps.search import FEW_SHOT_TRIALS, Trial, best_trial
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


@pytest.fixture(scope="module")
def trials():
    return [
        trial
        for trial in read_records(REFERENCE / "tuning")
        if (trial.dataset, trial.profile) == ("cifar100", "laptop")
    ]


def trials_of(method, trials, rule):
    return [one for one in trials if one.method == method.name and one.settings["federation.few_shot_images"] == rule]


def test_a_method_has_8_stored_trials_or_says_that_it_is_untuned(trials):
    methods = [entry.info for entry in registry.built_in_methods().values()]
    lacking = {method.name for method in methods if method.grid and len(trials_of(method, trials, "shared")) < 8}
    assert lacking == {method.name for method in methods if "laptop" in method.untuned_in}


@pytest.mark.parametrize("name", registry.built_in_methods())
def test_a_preset_for_own_shots_is_the_best_of_its_stored_trials(name, trials):
    method = registry.find_method(name).info
    keys = [key for key in method.grid if key in method.few_shot_settings and key not in method.only_with]
    if "laptop/own" not in method.presets:
        assert ("laptop/own" in method.untuned_in) == bool(keys)
        return
    tried = [
        Trial({key: one.settings[f"method.{key}"] for key in keys}, average(one.row("strict")), is_balanced(one))
        for one in sorted(trials_of(method, trials, "own"), key=lambda one: one.finished)
        if not one.variant.keys() & {f"method.{key}" for key in method.defaults.keys() - keys}
    ]
    assert len(tried) >= FEW_SHOT_TRIALS and best_trial(tried).settings == method.presets["laptop/own"]


def test_the_default_table_finds_reference_rows(records):
    request = Request("table1", load_experiment("table1"), "laptop")
    filled = {entry.plan.method.name for entry in collect(request, records, {})[0] if 0 in entry.records}
    assert {"uopp", "fed-dualp", "fed-ncm", "fed-calib", "fed-calib-lora"} <= filled


@pytest.mark.parametrize(
    ("experiment", "profile", "overrides"),
    [
        ("table1", "laptop", SHARED),
        ("ablation", "laptop", {}),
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


@pytest.mark.parametrize("has_broken_copy", [False, True])
@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
def test_table_1b_needs_no_data_set_that_the_reference_lacks(cli, tmp_path, monkeypatch, has_broken_copy, dry_run):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FFSCIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Archive, "_fetch", lambda *_: pytest.fail("a download was started"))
    if has_broken_copy:
        (tmp_path / "cache/data/CUB_200_2011/images").mkdir(parents=True)
        (tmp_path / "cache/data/CUB_200_2011/images.txt").touch()
    code, listed, said = cli("sweep", "table1b", "--profile", "laptop", "--methods", "teen", "--reference", *dry_run)
    assert code == 0 and "CUB-200 is left out" in said and ("classes.txt" in said) == has_broken_copy
    assert "4 in the reference, 0 done, 0 to do" in listed if dry_run else "nothing to do" in said


def test_a_caption_names_the_data_sets_in_the_order_of_their_columns(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Document, "add_plot", lambda *_: None)
    table = cli("report", "table1b", "--profile", "laptop", "--methods", "teen", "--reference")[1]
    assert "CIFAR-100, miniImageNet, CUB-200" in table


def test_a_data_set_that_is_asked_for_is_not_left_out(cli, tmp_path):
    words = ["table1b", "--profile", "laptop", "--methods", "teen", "--reference", "--results", tmp_path, "--dry-run"]
    assert "2 runs: 0 done, 2 to do" in cli("sweep", *words, "--dataset", "cub200")[1]


def test_a_method_that_needs_fp32_has_no_row_in_bf16(records):
    precisions = {one.provenance["precision"] for one in records if registry.find_method(one.method).info.needs_fp32}
    assert precisions == {"fp32"}
