"""Later code against what the release left on disk. `released/make.py` says how the fixtures were made."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import ffscil
import toy
from ffscil.federation.checkpoint import Checkpoint
from ffscil.plan import plan_run
from ffscil.registry import find_method
from ffscil.runs.migrations import without_retired_settings
from ffscil.runs.record import read_record
from ffscil.runs.runner import prepare
from ffscil.settings import RunSettings
from ffscil.studies.onboarding.bundle import read_bundle
from ffscil.studies.record import read_study_record
from released import interface, networks  # noqa: F401 (the import registers the networks)

STORED = Path(__file__).parent / "released" / "stored"
TABLES, ANSWERS = (json.loads((STORED / f"{name}.json").read_text()) for name in ("tables", "answers"))
HALF_FINISHED = sorted(path.name for path in (STORED / "half").iterdir())
WEIGHTS = {"backbone.weights": "vit.safetensors", "backbone.cnn_weights": "cnn.safetensors"}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = shutil.copytree(STORED, tmp_path_factory.mktemp("released") / "stored")
    with zipfile.ZipFile(root / "images.zip") as archive:
        archive.extractall(root)
    return root


def weights_in(root):
    return {key: str(root / name) for key, name in WEIGHTS.items()}


def settings_of(record, root):
    """Every setting, so that no profile or preset has a say. Those added since the release are at their defaults."""
    own = {f"method.{key}": value for key, value in find_method(record.method).info.defaults.items()}
    return (
        interface.defaults(RunSettings)
        | own
        | without_retired_settings(record.method, record.settings)
        | weights_in(root)
    )


def run_of(record, root, results):
    return prepare(plan_run(record.method, "demo", "folder", settings_of(record, root)), root / "images", results)


def assert_holds(stored, now, where):
    """Dictionaries may have gained keys."""
    for key, value in stored.items():
        assert key in now, f"{where}: {key} is gone"
        if isinstance(value, dict):
            assert_holds(value, now[key], f"{where}.{key}")
        elif key == "tasks":
            assert_holds(dict(enumerate(value)), dict(enumerate(now[key])), f"{where}.{key}")
            assert len(now[key]) == len(value)
        else:
            assert now[key] == value, f"{where}.{key}"


def assert_tables_hold(tables, folder):
    """Tables may have gained rows and columns. The audit's names say how a run departs from today's presets."""

    def figures(row):
        return (row | {key: row[key].partition(" (")[0] for key in row.keys() & {"Method"}}).items()

    assert tables
    for name, rows in tables.items():
        now = list(csv.DictReader(next(folder.rglob(f"{name}.csv")).open()))
        for row in rows:
            assert any(figures(row) <= figures(candidate) for candidate in now), f"{name} has lost {row}"


@pytest.mark.parametrize("name", ANSWERS)
def test_a_finished_run_opens_whole_and_is_not_run_again(root, name):
    directory = root / "finished" / name
    record = read_record(directory)
    assert_holds(json.loads((directory / "record.json").read_text()), record.model_dump(mode="json"), name)
    Checkpoint(directory / "checkpoint", CPU).verify()
    run = run_of(record, root, root / "finished")
    assert run.directory == directory and run.is_finished()


@pytest.mark.parametrize("name", ANSWERS)
def test_a_finished_run_predicts_alike(root, cli, name):
    (root / "finished" / name / "local-paths.json").write_text(json.dumps(weights_in(root)))
    images = sorted((root / "images" / "test").rglob("*.png"))
    code, printed, error = cli("predict", root / "finished" / name, *images, "--device", "cpu")
    assert code == 0, error
    answers = [line[-len("class0") :] for line in printed.splitlines()[-len(images) :]]
    # Other processors round differently, which may turn one near tie.
    assert sum(now != then for now, then in zip(answers, ANSWERS[name].split(), strict=True)) <= 1


@pytest.mark.parametrize("name", HALF_FINISHED)
def test_a_half_finished_run_resumes_to_the_same_end(root, capsys, name):
    unbroken = root / "finished" / name
    expected = read_record(unbroken)
    resumed = run_of(expected, root, root / "half").execute()
    assert resumed.name == name and "resuming at" in capsys.readouterr().err
    record = read_record(resumed)
    for then, now in zip(expected.exchanges, record.exchanges, strict=True):
        assert_holds(then.model_dump(exclude={"losses"}), now.model_dump(), name)
        assert now.losses == pytest.approx(then.losses, rel=1e-2, abs=1e-3)
    for protocol in expected.sessions[0].protocols:
        assert record.row(protocol) == pytest.approx(expected.row(protocol), abs=3.5)  # one test image
    state = Checkpoint(resumed / "checkpoint", CPU).state()
    # Whitening and Adam magnify rounding: without vector instructions, one head differs by 0.2%.
    for key, tensor in Checkpoint(unbroken / "checkpoint", CPU).state().items():
        # Rounding chooses among axes of nearly equal variance. The head, which is built on them, does not depend on it.
        if key == "space/directions":
            continue
        if key.endswith("/whitening"):
            state[key], tensor = state[key] @ state[key].T, tensor @ tensor.T
        assert (state[key].double() - tensor.double()).norm() <= 1e-2 * tensor.double().norm() + 1e-5, key


def test_a_half_finished_run_holds_private_state():
    (directory,) = (STORED / "half").glob("uopp_*")
    checkpoint = Checkpoint(directory / "checkpoint", CPU)
    assert checkpoint.manifest.task > 0 and any(map(checkpoint.private, checkpoint.manifest.private))


@pytest.mark.parametrize("method", [name for name in TABLES if name not in ("audit", "onboarding")])
def test_records_tabulate_alike(root, cli, tmp_path, method):
    record = read_record(next((root / "finished").glob(f"{method}_*")))
    settings = {key: value for key, value in settings_of(record, root).items() if key != "seed" and value != ""}
    words = ["--profile", "demo", "--dataset", "folder", "--methods", method, *toy.flags(settings)]
    code, _, error = cli("report", root / "outputs.toml", *words, "--results", root / "finished", "--out", tmp_path)
    assert code == 0, error
    assert_tables_hold(TABLES[method], tmp_path)


def test_the_audit_and_the_export_are_alike(root, cli, tmp_path):
    assert cli("audit", "--results", root / "finished", "--out", tmp_path)[0] == 0
    assert_tables_hold(TABLES["audit"], tmp_path)
    assert set(ffscil.load_results(root / "finished")["run"]) == set(ANSWERS)


def test_a_study_opens_whole_and_tabulates_alike(root, cli, tmp_path):
    (path,) = (root / "finished" / "studies").rglob("record.json")
    record = read_study_record(path)
    assert_holds(json.loads(path.read_text()), record.model_dump(mode="json"), "study")
    settings = {key: value for key, value in record.settings.items() if value != ""}
    words = ["onboarding", "--profile", "demo", "--seeds", "0", "--data", root / "study.csv", *toy.flags(settings)]
    words += ["--results", root / "finished"]
    assert cli("sweep", *words)[1].split() == [str(path.parent)]
    assert cli("report", *words, "--out", tmp_path)[0] == 0
    assert_tables_hold(TABLES["onboarding"], tmp_path)


def test_a_site_joins_from_a_bundle_alike(root, cli, tmp_path):
    (bundle,) = (root / "finished").rglob("bundle.safetensors")
    assert read_bundle(bundle).classes == ["c0", "c1", "c2"]
    assert cli("onboard", bundle, root / "site.csv", "--out", tmp_path)[0] == 0
    stored, made = (csv.DictReader(path.open()) for path in (root / "site-answers.csv", tmp_path / "answers.csv"))
    for then, now in zip(stored, made, strict=True):
        assert float(now.pop("novelty")) == pytest.approx(float(then.pop("novelty")), rel=1e-3, abs=2e-3)
        assert then.items() <= now.items()
