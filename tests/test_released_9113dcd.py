"""Later code must serve what commit 9113dcd left on disk. `released/9113dcd/make.py` made the fixtures.

The tests use only the commands and the documented Python names, so that they hold wherever the modules move.
"""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

import ffscil
from ffscil.cli.main import main
from released import commands, networks  # noqa: F401 (the import registers the networks)
from released.commands import ON_FOLDER, WEIGHTS, flags

STORED = Path(__file__).parent / "released" / "9113dcd" / "stored"
FINISHED, HALF_FINISHED = (
    sorted(path.name.partition("_")[0] for path in (STORED / folder).iterdir()) for folder in ("finished", "half")
)
MODELS = sorted(path.name for path in (STORED / "models").iterdir())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = shutil.copytree(STORED, tmp_path_factory.mktemp("released") / "stored")
    commands.bring_inputs(root)
    for record in root.rglob("record.json"):
        record.with_name("local-paths.json").write_text(json.dumps({k: str(root / v) for k, v in WEIGHTS.items()}))
    return root


@pytest.fixture(autouse=True)
def in_root(root, monkeypatch):
    monkeypatch.chdir(root)


@pytest.fixture
def output(cli):
    def run(*words):
        code, printed, error = cli(*words)
        assert code == 0, error
        return printed

    return run


def run_in(results, method):
    (directory,) = Path(results).glob(f"{method}_*")
    return directory


def record_of(directory):
    return json.loads((directory / "record.json").read_text())


def settings_of(directory):
    """Gives the run's settings, so that no preset has a say. A fallback that nobody set need not remain a setting."""
    settings = record_of(directory)["settings"] | WEIGHTS
    return {key: value for key, value in settings.items() if value != "" and key != "method.text_fallback"}


def repeated(method, results):
    return [
        "run",
        "--method",
        method,
        *ON_FOLDER,
        "--results",
        results,
        *flags(settings_of(run_in("finished", method))),
    ]


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def stored_answers(name):
    return rows_of(Path(f"answers/{name}.csv").read_text())


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name not in (".lock", "local-paths.json"))
    return {path: path.read_bytes() for path in files}


def assert_answers_alike(output, model, name, tolerance=2e-3):
    stored = stored_answers(name)
    unknown = ["--unknown"] if "nearest" in stored[0] else []
    made = rows_of(output("predict", model, "photos", "--top", 2, *unknown, "--device", "cpu"))
    for then, now in zip(stored, made, strict=True):
        first, second = float(then.pop("confidence")), float(then.pop("confidence_2"))
        assert [float(now["confidence"]), float(now["confidence_2"])] == pytest.approx([first, second], abs=tolerance)
        del then["class_2"]  # it may tie with the third, whose confidence is not stored
        assert then.items() <= now.items() or first - second < tolerance, now


def assert_tables_hold(method, report):
    """Tables may have gained rows and columns."""
    paths = list(Path("tables", method).iterdir())
    assert paths
    for path in paths:
        now = rows_of(next(report.rglob(path.name)).read_text())
        for row in rows_of(path.read_text()):
            assert any(row.items() <= candidate.items() for candidate in now), f"{path.name} has lost {row}"


def assert_same_end(output, resumed, unbroken, scratch):
    assert resumed.name == unbroken.name
    for then, now in zip(record_of(unbroken)["exchanges"], record_of(resumed)["exchanges"], strict=True):
        assert now["losses"] == pytest.approx(then.pop("losses"), rel=1e-2, abs=1e-3)
        assert then.items() <= now.items()
    figures, states = [], []
    for directory in (unbroken, resumed):
        frame = ffscil.load_results(directory.parent)
        figures.append(list(frame[frame["run"] == directory.name]["accuracy"]))
        output("pack", directory, "--out", scratch / directory.parent.name)
        states.append(load_file(scratch / directory.parent.name / "state.safetensors"))
    assert figures[0] and figures[1] == pytest.approx(figures[0], abs=3.5)  # one test image
    for key, then in states[0].items():
        now = states[1][key]
        # Rounding chooses among axes of nearly equal variance. The head, which is built on them, does not depend on it.
        if key == "space/directions":
            continue
        if key.endswith("/whitening"):
            now, then = now @ now.T, then @ then.T
        assert (now.double() - then.double()).norm() <= 1e-2 * then.double().norm() + 1e-5, key


@pytest.mark.parametrize("method", FINISHED)
def test_a_finished_run_is_not_run_again(output, method):
    directory = run_in("finished", method)
    before = contents(directory)
    assert Path(output(*repeated(method, "finished")).splitlines()[-1]).samefile(directory)
    assert contents(directory) == before


@pytest.mark.parametrize("method", FINISHED)
def test_a_finished_run_predicts_alike_before_and_after_packing(output, tmp_path, method):
    assert_answers_alike(output, run_in("finished", method), method)
    output("pack", run_in("finished", method), "--out", tmp_path / "model")
    assert_answers_alike(output, tmp_path / "model", method)


@pytest.mark.parametrize("method", HALF_FINISHED)
def test_a_half_finished_run_resumes_to_the_same_end(cli, output, tmp_path, method):
    code, _, error = cli(*repeated(method, "half"))
    assert code == 0 and "resuming" in error.lower(), error
    resumed, unbroken = run_in("half", method), run_in("finished", method)
    assert_same_end(output, resumed, unbroken, tmp_path)
    assert_answers_alike(output, resumed, method, tolerance=2e-2)


@pytest.mark.parametrize("name", MODELS)
def test_a_packed_model_predicts_alike(output, name):
    assert_answers_alike(output, f"models/{name}", name)


@pytest.mark.parametrize("name", ["packed", "taught"])
def test_a_packed_model_keeps_its_centre_crop_in_python(name):
    model, stored = ffscil.load_model(f"models/{name}", device="cpu"), stored_answers(name)
    photos = [Image.open(row["path"]).copy() for row in stored]
    assert {np.sign(photo.width - photo.height) for photo in photos} == {-1, 0, 1}
    for images in ([row["path"] for row in stored], photos, [np.asarray(photo) for photo in photos]):
        assert model.predict(images, unknown=True) == [row["class"] for row in stored]
    squeezed = [photo.resize((32, 32)) for photo in photos]
    assert model.predict(squeezed) != model.predict(photos)


def test_a_packed_model_learns_alike(output, tmp_path):
    output("learn", "models/packed", "new", "--out", tmp_path / "taught", "--device", "cpu")
    assert_answers_alike(output, tmp_path / "taught", "taught", tolerance=2e-2)


def test_a_taught_model_can_be_taught_again(output, tmp_path):
    (tmp_path / "violet").mkdir()
    for index in range(5):
        Image.new("RGB", (32, 32), (120 + index, 20, 160)).save(tmp_path / "violet" / f"{index}.png")
    output("learn", "models/taught", tmp_path / "violet", "--out", tmp_path / "model", "--device", "cpu")
    model = ffscil.load_model(tmp_path / "model", device="cpu")
    assert model.predict(["new/orange/0.png", tmp_path / "violet" / "0.png"]) == ["orange", "violet"]


@pytest.mark.parametrize("method", FINISHED)
def test_a_finished_run_tabulates_alike(output, tmp_path, method):
    words = [*ON_FOLDER, "--methods", method, *flags(settings_of(run_in("finished", method)))]
    output("report", "outputs.toml", *words, "--results", "finished", "--out", tmp_path)
    assert_tables_hold(method, tmp_path)


def test_the_export_is_alike(output):
    made = rows_of(output("export", "--results", "finished"))
    for then, now in zip(rows_of(Path("export.csv").read_text()), made, strict=True):
        assert then.items() <= now.items()


def test_a_tuned_file_finds_its_run_and_is_named_under_its_tables(output, tmp_path):
    directory = run_in("tuned", "teen")
    harness = {key: value for key, value in settings_of(directory).items() if not key.startswith("method.")}
    words = [*ON_FOLDER, *flags(harness), "--tuned", "tuned.json", "--results", "tuned"]
    assert Path(output("run", "--method", "teen", *words).splitlines()[-1]).samefile(directory)
    output("report", "outputs.toml", "--methods", "teen", *words, "--out", tmp_path)
    assert_tables_hold("teen", tmp_path)
    notes = rows_of((tmp_path / "accuracy_strict.csv").read_text())[0]["Notes"]
    assert "3 trials" in notes and "method.shift=0.5" in notes


def test_a_site_and_its_server_resume_to_the_same_end(output, capsys, tmp_path):
    unbroken, address = run_in("site/finished", "uopp"), commands.free_address()
    assert list(Path("site/state").rglob("*.safetensors")), "the site holds no private state"
    # With one site, only one side computes at a time, so the two can share this process's random numbers.
    site = commands.in_thread(main, commands.site(address, "site/state"))
    code = main(commands.serve(address, "site/half", settings_of(unbroken)))
    error = capsys.readouterr().err
    assert code == 0 and "resuming" in error.lower(), error
    assert site.result(commands.PATIENCE) == 0
    assert not list(Path("site/state").rglob("*.safetensors"))
    assert_same_end(output, run_in("site/half", "uopp"), unbroken, tmp_path)
