"""`--reference`: our committed runs beside a user's own."""

import csv
import itertools
import random
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from ffscil import registry
from ffscil.cli.main import build_parser
from ffscil.datasets.download import Archive
from ffscil.reporting.audit import build_audit
from ffscil.reporting.render.document import Document
from ffscil.reporting.report import build_report
from ffscil.reporting.sources.collect import collect
from ffscil.reporting.tables.published import published_rows
from ffscil.runs import reference
from ffscil.runs.results import mixture_warnings
from paths import ROOT
from reports import as_reference, plan, request, rows_of

PLUGIN = """
from ffscil.method import MethodInfo
from ffscil.methods.fed_ncm import FedNCM

class Mine(FedNCM):
    info = MethodInfo(name="mine", label="Mine")
    edit = {}
"""


@pytest.fixture(autouse=True)
def no_figures_or_downloads(monkeypatch):
    monkeypatch.setattr(Document, "add_plot", lambda *_: None)
    monkeypatch.setattr(Archive, "_fetch", lambda *_: pytest.fail("a download was started"))


@pytest.fixture
def run(fake):
    """A record with one accuracy in both of its sessions. Each is newer than the last."""
    clock = itertools.count(1000)

    def record(method, accuracy, seed=0, ours=False, settings=None, provenance=None, **changes):
        made = fake(plan(method, seed, **settings or {}), [accuracy] * 2, finished=str(next(clock)), **changes)
        stated = {"commit": "abcdef0123", "processor": "Lab CPU"} if ours else {"processor": "Home CPU"}
        made = made.model_copy(update={"provenance": made.provenance | stated | (provenance or {})})
        return as_reference(made) if ours else made

    return record


@pytest.fixture
def load_plugin(tmp_path):
    def load(edit):
        (tmp_path / "mine.py").write_text(PLUGIN.format(edit))
        registry.load_plugins([tmp_path / "mine.py"])
        return registry.find_method("mine").info.source_hash

    return load


def document_of(kind, records):
    return build_audit(records) if kind == "audit" else build_report(request(), records, {})


def averages(document, item=0):
    """Of the rows that have runs."""
    content = next(content for name, content in document.items[item].files.items() if name.endswith(".csv"))
    rows = csv.DictReader(content.decode().splitlines())
    column = "Avg" if "Avg" in rows.fieldnames else "Avg (%) strict"
    return {row["Method"]: float(row[column]) for row in rows if row[column] != "-"}


def notes(document, item=0):
    return " ".join(document.items[item].content.notes)


@pytest.mark.parametrize("kind", ["report", "audit"])
def test_the_rows_are_marked_but_in_a_paper_whose_appendix_names_commit_and_hardware(run, kind):
    document = document_of(kind, [run("teen", 50), run("uopp", 60, ours=True)])
    assert averages(document) == {"TEEN": 50, "UOPP [ref]": 60}
    for name, content in document.items[0].files.items():
        text = re.sub(r"[\\{}]", "", content.decode())
        assert ("UOPP [ref]" in text) != name.endswith(".tex") and "TEEN [ref]" not in text, name
    origin = "reference runs that come with ffscil. Run with cpu on Lab CPU: UOPP at commit abcdef0."
    assert origin in notes(document)
    assert all(origin in document.paper_files()[name].decode() for name in ("setup.tex", "setup.md"))


def test_figures_and_rows_named_by_variants_are_marked(run):
    records = [run("uopp", 60, ours=True), run("uopp", 50, settings={"shots": 1})]
    assert b"UOPP at commit abcdef0" in build_report(request(kind="curves"), records, {}).paper_files()["setup.md"]
    asked = request(kind="ablation")
    base = asked.variants()[0].model_copy(update={"methods": ["uopp"]})
    changes = [{"name": "a", "label": "A (whole)"}, {"name": "B", "settings": {"shots": 1}}]
    experiment = asked.experiment.model_copy(update={"variants": [base.model_copy(update=one) for one in changes]})
    table = build_report(replace(asked, experiment=experiment), records, {}).items[0].content
    assert [row[0] for row in table.rows] == ["A (whole) [ref]", "B"]


@pytest.mark.parametrize("kind", ["report", "audit"])
def test_an_own_run_wins_over_ours_seed_by_seed(run, kind):
    records = [run("teen", 20), *(run("teen", 50, seed, ours=True) for seed in range(3))]  # ours are the newer
    document = document_of(kind, records)
    assert averages(document) == {"TEEN [ref]": 40}
    assert "TEEN in seed 1 and 2 at commit" in notes(document)
    assert averages(document_of(kind, records[:2])) == {"TEEN": 20}


def test_one_seed_beside_three_is_paired_on_that_seed(run):
    records = [run("teen", 50), run("pilora", 30, ours=True)]
    records += [run("uopp", accuracy, seed, ours=True) for seed, accuracy in enumerate([55, 70, 85])]
    document = document_of("report", records)
    rows = rows_of(document)
    assert (rows["TEEN"]["Gap"], rows["TEEN"]["Seeds"], rows["UOPP [ref]"]["Seeds"]) == ("5.00", "1", "3")
    assert "same seeds, add: --seeds 0" in notes(document)
    assert averages(build_report(replace(request(), seeds=[0]), records, {}))["UOPP [ref]"] == 55


@pytest.mark.parametrize(
    "change, named",
    [
        ({"data_fingerprint": "yours"}, r"other data: the data_fingerprint is \w+ there and yours here"),
        ({"provenance": {"weights_hash": "y", "checkpoint_hash": "y"}}, r"weights_hash is \w+ there and y here"),
        ({"settings": {"federation.rounds": 9}}, "federation.rounds is 3 there and 9 here"),
    ],
)
def test_unlike_runs_never_join_and_the_note_names_what_differs(run, change, named):
    records = [run("teen", 50, **change), *(run("uopp", 60, seed, ours=True) for seed in range(3))]
    report = build_report(replace(request(), overrides=change.get("settings", {})), records, {})
    for document, item in ((report, 0), (build_audit(records), -1)):
        assert averages(document, item) == {"TEEN": 50}
        assert re.search(named, notes(document, item))


def test_another_version_or_profile_is_named(run):
    old = run("uopp", 60, ours=True, method_version=0)
    assert "version is 0 there" in notes(document_of("report", [old]))
    said = notes(build_report(replace(request(), profile="desk"), [old], {}))
    assert "no reference run on cifar100 in the profile desk. There are some on cifar100 in laptop." in said


def test_one_checkpoint_joins_although_processors_round_its_positions_differently(run):
    there, here = ({"weights_hash": name, "checkpoint_hash": "same"} for name in ("x86", "arm"))
    document = document_of("report", [run("teen", 50, provenance=here), run("fed-ncm", 60, 0, True, provenance=there)])
    assert averages(document) == {"TEEN": 50, "Fed-NCM [ref]": 60}
    assert "weights" not in notes(document) and "not checked" not in notes(document)


def test_own_times_are_kept_beside_more_reference_rows(run):
    records = [run("teen", 50), run("uopp", 60, ours=True), run("fed3r", 60, ours=True)]
    rows = rows_of(build_report(request(kind="costs"), records, {}), "t.csv")
    assert [name for name, row in rows.items() if row["Time (min)"] != "-"] == ["TEEN"]


def test_methods_that_name_only_a_plugin_get_every_rival(run, load_plugin):
    source = load_plugin(1)
    records = [run("mine", 50, provenance={"plugin_source": source})]
    records += [run(name, 60, ours=True) for name in ("uopp", "teen")]
    for methods, shown in (["mine"], {"UOPP [ref]", "TEEN [ref]"}), (["mine", "teen"], {"TEEN [ref]"}):
        assert averages(build_report(replace(request(), methods=methods), records, {})).keys() == {"Mine", *shown}


def test_no_table_mixes_data_weights_or_sources_and_no_own_run_is_lost(run, load_plugin):
    load_plugin(1)
    draw = random.Random(0)
    for _ in range(25):
        records = []
        for method in draw.choices(["mine", "teen", "uopp"], k=8):
            weights = draw.choice("vw")
            provenance = {"weights_hash": weights, "checkpoint_hash": weights}
            provenance["plugin_source"] = draw.choice(["", "a", "b"]) if method == "mine" else ""
            ours = method != "mine" and draw.random() < 0.6
            copy = draw.choice("xy")
            records.append(run(method, 50, draw.randrange(2), ours, provenance=provenance, data_fingerprint=copy))
        asked = replace(request(), methods=["mine", "teen", "uopp"])
        shown = [one for entry in collect(asked, records, {})[0] for one in entry.records.values()]
        alone = collect(asked, [one for one in records if not one.is_reference], {})[0]
        own = [one for one in shown if not one.is_reference]
        assert len({one.data_fingerprint for one in shown}) == 1
        assert len({one.plugin_source for one in shown if one.method == "mine"}) <= 1
        assert [one.finished for one in own] == [one.finished for entry in alone for one in entry.records.values()]
        assert not own or {one.weights_hash for one in shown} == {one.weights_hash for one in own}


@pytest.mark.parametrize("kind", ["report", "audit"])
@pytest.mark.parametrize("older", [{}, {"plugin_source": "older"}])
def test_the_newest_source_of_a_plugin_is_reported_alone(run, load_plugin, monkeypatch, kind, older):
    load_plugin(1)
    records = [run("mine", 20, seed, provenance=older) for seed in range(3)]
    records.append(run("mine", 70, provenance={"plugin_source": "newer"}))
    monkeypatch.setattr(registry, "_plugins", {})
    document = document_of(kind, records)
    assert averages(document) == {"Mine": 70}
    assert "its newest source (newer), and leave out 3 runs" in notes(document)
    assert "different edits of mine" in mixture_warnings(records)[0]


def test_a_report_says_when_its_figures_are_not_the_loaded_sources(run, load_plugin):
    records = [run("mine", 10 * edit, provenance={"plugin_source": load_plugin(edit)}) for edit in (1, 2)]
    load_plugin(3)
    document = document_of("report", records)
    assert averages(document) == {"Mine": 20} and "which is loaded now. A sweep runs it again." in notes(document)
    load_plugin(1)  # the edits are undone
    assert averages(document_of("report", records)) == {"Mine": 10}


def test_a_dry_run_without_data_has_work_after_an_edit(run, load_plugin, monkeypatch):
    from ffscil.sweeps.dry_run import DryRun

    monkeypatch.setattr(DryRun, "_check", lambda *_: None)
    records = [run("mine", 50, provenance={"plugin_source": load_plugin(1)}), run("mine", 50, 1)]
    judge = DryRun(None, [Path("results")], records)
    assert [judge.is_done(plan("mine", seed)) for seed in (0, 1)] == [True, False]
    load_plugin(2)
    assert not judge.is_done(plan("mine"))


@pytest.fixture
def toy_reference(lab, tmp_path, monkeypatch):
    """A reference with one run on the toy data, and the words of a sweep that asks for it."""
    folder = tmp_path / "reference" / "run"
    folder.mkdir(parents=True)
    (folder / "record.json").write_text(lab.trace("fed-ncm").record.model_dump_json())
    monkeypatch.setattr(reference, "reference_folder", lambda: folder.parent)
    (experiment := tmp_path / "mine.toml").write_text('methods = ["fed-ncm", "teen"]\nseeds = [0]\n')
    return folder / "record.json", lab.experiment(experiment, tmp_path / "results", "--reference")


def test_a_sweep_runs_only_what_the_reference_lacks(cli, toy_reference, tmp_path):
    _, words = toy_reference
    assert "2 runs: 1 in the reference, 0 done, 1 to do" in cli("sweep", *words, "--dry-run")[1]
    assert cli("sweep", *words)[0] == 0
    assert [path.parent.name[:4] for path in (tmp_path / "results").glob("*/record.json")] == ["teen"]
    table = cli("report", *words, "--out", tmp_path / "out", "--seeds", "0,1")[1]
    assert re.search(r"^Fed-NCM \[ref\] +None +\d", table, re.M) and re.search(r"^TEEN +None +\d", table, re.M)
    assert build_parser().parse_args(shlex.split(re.search("To fill them: ffscil (.*)", table)[1])).reference
    assert cli("sweep", *words[:-1])[0] == 0  # the user repeats ours
    assert "2 runs: 2 done, 0 to do" in cli("sweep", *words, "--dry-run")[1]


@pytest.mark.parametrize("key", ["data_fingerprint", "weights_hash", "federation.rounds"])
def test_a_sweep_repeats_a_reference_run_that_differs(cli, toy_reference, key):
    path, words = toy_reference
    text = re.sub(r',"checkpoint_hash":"\w*"', "", path.read_text())
    path.write_text(re.sub(rf'("{key}":"?)\w+', r"\g<1>7", text))
    _, listed, said = cli("sweep", *words, "--dry-run")
    assert "2 runs: 0 done, 2 to do" in listed and f"{key} is 7 there" in said


def test_an_audit_needs_no_results_folder(cli, toy_reference, tmp_path):
    code, table, _ = cli("audit", "--reference", "--results", tmp_path / "none", "--out", tmp_path / "out")
    assert code == 0 and "[ref]" in table


def test_advice_on_the_floor_is_a_valid_command(run):
    said = notes(build_report(replace(request(), arguments=["--reference"]), [run("uopp", 60, ours=True)], {}))
    assert "To check it: ffscil run --method fed-ncm --profile laptop --dataset cifar100 " in said
    assert said.count("--reference") == 1  # in the sweep's command


@pytest.mark.parametrize("command", ["sweep", "report"])
def test_a_study_refuses_the_flag(cli, command):
    code, _, said = cli(command, "one-round", "--profile", "demo", "--reference")
    assert code == 2 and "Leave --reference out" in said


@pytest.mark.parametrize("command", ["sweep", "report"])
@pytest.mark.parametrize("flag", ["--ours=fed-ncm", "--tuned=choice.json"])
def test_a_study_refuses_the_flags_of_experiments(cli, tmp_path, command, flag):
    code, _, said = cli(command, "one-round", "--profile", "demo", "--results", tmp_path, flag)
    assert code == 2 and "only experiments take" in said


def test_make_passes_the_flags_on(tmp_path):
    (tool := tmp_path / "ffscil").write_text('#!/bin/sh\necho "$@" >&2\n')
    tool.chmod(0o755)
    words = ["table1", "audit", f"BIN={tmp_path}", "REFERENCE=1", "OURS=mine", "TUNED=$a.toml", "PLUGIN=m.py"]
    done = subprocess.run(["make", "-o", ".venv/installed", *words], cwd=ROOT, capture_output=True, text=True)
    sweep, report, audit = (build_parser().parse_args(line.split()) for line in done.stderr.splitlines())
    for args in (sweep, report):
        assert (args.reference, args.ours, args.tuned, args.plugin) == (True, "mine", [Path("$a.toml")], ["m.py"])
    assert audit.reference and audit.first_plugins == ["m.py"]


def test_a_reference_row_keeps_its_published_figures(run):
    table = build_report(request(kind="published", published=["1a"]), [run("uopp", 60, ours=True)], {}).items[0].content
    printed = next(row.avg for row in published_rows() if (row.table, row.method) == ("1a", "UOPP"))
    assert next(row[1].mean for row in table.rows if row[0] == "UOPP [ref]") == printed


def test_a_sweep_takes_a_reference_run_whose_positions_were_rounded_differently(cli, toy_reference):
    path, words = toy_reference
    path.write_text(re.sub(r'("weights_hash":")\w+', r"\g<1>other", path.read_text()))
    assert "1 in the reference" in cli("sweep", *words, "--dry-run")[1]
