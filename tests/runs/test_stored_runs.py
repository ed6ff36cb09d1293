"""Damaged records of runs and studies, and which stored runs a study's commands take."""

import copy
import csv
import json
import random
import shutil
from pathlib import Path

import pytest

import toy
from ffscil.cli.main import main
from ffscil.errors import UserError
from ffscil.reporting.audit import build_audit
from ffscil.reporting.render.document import Document
from ffscil.reporting.render.table import Block, Column, Number, Table
from ffscil.reporting.report import build_report
from ffscil.runs.record import read_record
from ffscil.studies.findings import Findings
from ffscil.studies.onboarding.bundle import read_bundle
from ffscil.studies.record import read_study_record
from ffscil.sweeps.experiment import Experiment, Request
from ffscil.tensors import digest
from paths import TESTS

RELEASED = TESTS / "released" / "stored"
GONE = object()


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(Document, "add_plot", lambda *_: None)


def altered(content, path, value):
    content = part = copy.deepcopy(content)
    for key in path[:-1]:
        part = part[key]
    if value is GONE:
        del part[path[-1]]
    else:
        part[path[-1]] = value
    return content


def random_path(content, chance):
    path = []
    while isinstance(content, dict | list) and content and (not path or chance.random() < 0.8):
        path.append(chance.choice(list(content) if isinstance(content, dict) else range(len(content))))
        content = content[path[-1]]
    return path


@pytest.fixture
def record(lab):
    return json.loads((lab.trace("fed-ncm").directory / "record.json").read_text())


def test_a_record_that_lacks_any_field_is_named(record, cli, tmp_path):
    (path := tmp_path / "run/record.json").parent.mkdir()
    inner = [("settings", "backbone.cnn"), ("settings", "federation.rounds"), ("provenance", "weights_hash")]
    later = {"overlapping_images", "has_real_sites", "flops", "round_scores"}
    for field in [*((key,) for key in record.keys() - later), *inner, ("sessions", 1, "protocols", "released")]:
        path.write_text(json.dumps(altered(record, field, GONE)))
        code, _, err = cli("export", "--results", tmp_path)
        assert code == 2 and f"{path} is damaged" in err and field[-1] in err.partition("is damaged")[2], field


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (("settings", "seed"), "0"),
        (("settings", "shots"), [5]),
        (("settings", "backbone.cnn"), 18),
        (("provenance", "threads"), None),
        (("clients",), "4"),
        (("clients_per_round",), 0),
        (("never_held",), [99]),
        (("exchanges", 0, "bytes_up"), 10**400),
        (("sessions", 0, "total", 0), True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_value_is_named(record, tmp_path, field, value):
    (tmp_path / "record.json").write_text(json.dumps(altered(record, field, value)))
    with pytest.raises(UserError, match=r"record\.json is damaged"):
        read_record(tmp_path)


@pytest.mark.parametrize("depth", [300, 100_000])
def test_deep_or_huge_records_are_named(record, tmp_path, monkeypatch, depth):
    (path := tmp_path / "record.json").write_text(
        json.dumps(record).replace('"variant": {', '"variant": {"a": ' + "[" * depth + "]" * depth + ",")
    )
    for read in (lambda: read_record(tmp_path), lambda: read_study_record(path)):
        with pytest.raises(UserError, match=r"record\.json is damaged"):
            read()
    monkeypatch.setattr("ffscil.runs.record.MOST_RECORD_BYTES", 100)
    with pytest.raises(UserError, match="over the limit"):
        read_record(tmp_path)


def test_any_damage_to_a_record_gives_tables_or_a_refusal(record, tmp_path):
    outputs = [{"name": kind, "kind": kind} for kind in ("sessions", "costs", "server-memory")]
    experiment = Experiment.model_validate({"methods": ["fed-ncm"], "outputs": outputs})
    asked, chance, refused = (
        Request("mine.toml", experiment, "demo", "folder", overrides=toy.SETTINGS),
        random.Random(0),
        0,
    )
    for _ in range(100):
        damage = random_path(record, chance), chance.choice([GONE, None, "x", -1, 0, 1.5, [], {}, [[]], True])
        (tmp_path / "record.json").write_text(json.dumps(altered(record, *damage)))
        try:
            records = [read_record(tmp_path)]
            assert build_report(asked, records, {}).items and build_audit(records).items, damage
        except UserError:
            refused += 1
    assert 50 < refused < 100


TINY = {"rounds": 2, "steps": 1, "adaptation_rounds": 1, "adaptation_steps": 1, "chance_draws": 2, "arriving": 1}
TINY |= {"width": 8, "hidden": 8, "bottleneck": 2, "grid_side": 1, "lwf_weights": [1.0], "ewc_weights": [1.0]}
STUDY = ["onboarding", "--profile", "demo", "--dataset", "bearings", *toy.flags(TINY)]


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory, isolated):
    root = tmp_path_factory.mktemp("study")
    assert main(["sweep", *STUDY, "--seeds", "0", "--data", str(RELEASED / "study.csv"), "--results", str(root)]) == 0
    return root


@pytest.fixture
def study(finished_study, tmp_path):
    """The words that ask for a finished run of the onboarding study, its data and its record."""
    results = shutil.copytree(finished_study, tmp_path / "results")
    data = shutil.copy(RELEASED / "study.csv", tmp_path / "cwru_features.csv")
    return [*STUDY, "--results", results], data, next(results.rglob("record.json"))


def test_any_damage_to_a_study_record_gives_tables_or_a_refusal(study, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(Document, "write", lambda *_: None)
    words, _, path = study
    content, chance = json.loads(path.read_text()), random.Random(0)
    for field in [*((key,) for key in content), *(("figures", key) for key in content["figures"])]:
        path.write_text(json.dumps(altered(content, field, GONE)))
        code, _, err = cli("report", *words)
        assert code == 2 and f"{path} is damaged" in err, field
    for _ in range(25):
        field = ["figures", *random_path(content["figures"], chance)]
        path.write_text(json.dumps(altered(content, field, chance.choice([GONE, None, "x", [], {}]))))
        code, _, err = cli("report", *words)
        assert code == 0 or (code == 2 and str(path) in err), field


@pytest.mark.parametrize("dataset", ["synthetic", "cifar100"])
def test_a_one_round_record_needs_its_figures(tmp_path, dataset):
    content = json.loads((TESTS / f"runs/stored/one-round-{dataset}.json").read_text())
    for key in content["figures"].keys() - {"validation"}:
        (path := tmp_path / "record.json").write_text(json.dumps(altered(content, ("figures", key), "0.5")))
        with pytest.raises(UserError, match=key):
            read_study_record(path)


@pytest.mark.parametrize("named_by", ["--data", "FFSCIL_DATA"])
def test_a_studys_runs_count_only_for_their_own_data(study, cli, tmp_path, monkeypatch, named_by):
    words, data, _ = study
    if named_by == "FFSCIL_DATA":
        monkeypatch.setenv("FFSCIL_DATA", str(tmp_path))
    else:
        words += ["--data", data]
    assert cli("sweep", *words, "--seeds", "0", "--dry-run")[1].startswith("done")
    assert cli("report", *words, "--out", tmp_path / "a")[0] == 0
    data.write_text("\n".join(data.read_text().splitlines()[:-1]))
    assert cli("sweep", *words, "--seeds", "0", "--dry-run")[1].startswith("to do")
    code, out, err = cli("report", *words, "--out", tmp_path / "b")
    assert (code, out) == (2, "") and "another copy" in err
    assert cli("sweep", *words, "--set", "arriving=50", "--dry-run")[0] == 2


def test_a_dry_run_of_a_study_works_without_its_data(cli, tmp_path):
    code, out, err = cli("sweep", "onboarding", "--profile", "laptop", "--results", tmp_path, "--dry-run")
    assert code == 0 and "to do" in out and "done" not in out and "bearings is not here" in err


def test_a_study_reads_all_folders_and_only_the_stated_seed(study, cli, tmp_path):
    words, data, path = study
    other = shutil.copytree(tmp_path / "results", tmp_path / "other") / "studies/onboarding/second"
    other.mkdir()
    content = altered(json.loads(path.read_text()), ("figures", "before"), 10.0)
    (other / "record.json").write_text(json.dumps(content | {"run": "second", "seed": 1}))

    def row(*more):
        assert cli("report", *words, "--results", tmp_path / "other", *more, "--out", tmp_path)[0] == 0
        return next(csv.DictReader((tmp_path / "bearings_federation.csv").open()))

    first = read_study_record(path).figures["before"]
    assert row()["Accuracy (%)"] == f"{(first + 10) / 2:.1f}" and row("--set", "seed=1")["Accuracy (%)"] == "10.0"
    assert cli("sweep", *words, "--data", data, "--seeds", "0", "--results", tmp_path / "new")[1].split() == [
        str(path.parent)
    ]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_lost_bundle_is_rebuilt(study, cli, damage):
    words, data, path = study
    words += ["--data", data, "--seeds", "0"]
    before, record = digest(read_bundle(path.parent).state), path.read_bytes()
    damage(path.parent / "bundle.safetensors")
    assert cli("sweep", *words, "--dry-run")[1].startswith("to do")
    code, _, err = cli("sweep", *words)
    assert code == 0 and "rebuilt" in err
    assert digest(read_bundle(path.parent).state) == before and path.read_bytes() == record


def test_a_studys_uneven_rows_show_their_counts(study):
    one = read_study_record(study[2])
    records = [one.model_copy(update={"seed": s, "settings": {"method": m}}) for m, s in (("a", 0), ("a", 1), ("b", 0))]
    findings = Findings(Document("", ""), {}, {}, records, 2)
    rows = [[name, Number([1.0] * len(findings.of(method=name)))] for name in "ab"]
    findings.add_table("t", "T", Table([Column("Method"), Column("Figure")], [Block(rows)]))
    table = findings.document.items[0].content
    assert [row[-1] for row in table.rows] == ["2", "1"] and "up to 2 seeds, and as few as 1" in table.caption
