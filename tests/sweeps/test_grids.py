"""Grids in experiment files, and the files of `ffscil tune`."""

import csv
import io
import itertools
import json
import random
import re
import tomllib
from dataclasses import replace

import pytest

from ffscil import UserError, registry
from ffscil.cli.arguments import experiment_request, run_plan
from ffscil.cli.main import build_parser, main
from ffscil.plan import plan_run
from ffscil.reporting import report
from ffscil.reporting.figures.tradeoffs import metric_against_setting
from ffscil.reporting.notes.rows import tuning_notes
from ffscil.reporting.sources.collect import collect
from ffscil.runs.results import read_records
from ffscil.sweeps.experiment import Request, load_experiment
from paths import ROOT

GRID_OUTPUT = '[[outputs]]\nname = "g"\nkind = "grid"\n'
PLUGIN = """
from ffscil.method import MethodInfo, Section
from ffscil.methods.fed_ncm import FedNCM


class Settings(Section):
    shift: float = 0.0
    rate: float = 1.0
    trains: bool = True


class Mine(FedNCM):
    info = MethodInfo("mine", "Mine", grid=GRID, only_with={"rate": {"trains": True}}, few_shot_settings=["shift"])
    Settings = Settings

    def predict(self, state, images, latest):
        logits = super().predict(state, images, latest)
        return logits if self.settings.shift == 0.75 else -logits
"""


def asked(folder, text, **more):
    (folder / "mine.toml").write_text(text)
    return Request("mine.toml", load_experiment(str(folder / "mine.toml")), "laptop", **more)


def test_a_grid_makes_the_runs_of_its_variants_written_out(tmp_path):
    choices = {"shots": [1, 3, 5], "federation.rounds": [1, 2, 4], "method.shift": [0.1, 0.2], "augment": ["none"]}
    draw = random.Random(0)
    for _ in range(6):
        grid = {key: draw.sample(choices[key], len(choices[key])) for key in draw.sample(list(choices), 3)}
        top = 'methods = ["fed-ncm", "teen"]\n'
        swept = top + "[grid]\n" + "".join(f"{key} = {json.dumps(values)}\n" for key, values in grid.items())
        written = top
        for number, values in enumerate(itertools.product(*grid.values())):
            written += f'[[variants]]\nname = "v{number}"\n'
            written += "".join(f"settings.{key} = {json.dumps(v)}\n" for key, v in zip(grid, values, strict=True))
        assert asked(tmp_path, swept).plans() == asked(tmp_path, written).plans()


def test_each_variant_may_sweep_its_own_setting(tmp_path):
    text = """methods = ["teen"]
    grid = { Shots = [1, 5] }
    variants = [{ name = "a", grid = { "method.shift" = [0.1, 0.2], shots = [3] } }, { name = "b", label = "B" }]
    outputs = [
        { name = "g", kind = "grid", setting = "Method.Shift" },
        { name = "s", kind = "summary", variants = ["b"] },
    ]
    """
    request = asked(tmp_path, text)
    runs = [(plan.settings.shots, plan.method_settings["shift"]) for plan in request.plans()]
    preset = plan_run("teen", "laptop").method_settings["shift"]
    assert runs == [(3, 0.1), (3, 0.2), (1, preset), (5, preset)]
    assert [variant.label for variant in request.variants()][2:] == ["B, shots=1", "B, shots=5"]
    assert [output.variants for output in request.experiment.outputs] == [
        ["a, shots=3, method.shift=0.1", "a, shots=3, method.shift=0.2"],
        ["b, shots=1", "b, shots=5"],
    ]


def test_the_figure_and_its_table_hold_each_points_mean(tmp_path, fake, monkeypatch):
    text = 'methods = ["fed-ncm", "teen"]\nseeds = [0, 1]\n[grid]\nmethod.shift = [0.5, 0.01, 0.1]\nshots = [1, 5]\n'
    request = asked(tmp_path, text + GRID_OUTPUT)

    def average(plan):
        return 20 + plan.settings.shots + 100 * plan.method_settings.get("shift", 0) + 2 * plan.settings.seed

    plans = [plan for plan in request.plans() if (plan.settings.shots, plan.method_settings.get("shift")) != (1, 0.1)]
    records = [fake(plan, [average(plan) + 1, average(plan) - 1]) for plan in plans]
    figures = []
    monkeypatch.setitem(report.FIGURES, "grid", lambda v: figures.append(metric_against_setting(v)) or figures[-1])
    files = {
        name: file for item in report.build_report(request, records, {}).items for name, file in item.files.items()
    }

    expected = {
        "Fed-NCM, shots=1": ["22.00"] * 3,
        "Fed-NCM, shots=5": ["26.00"] * 3,
        "TEEN, shots=1": ["23.00", "-", "72.00"],
        "TEEN, shots=5": ["27.00", "36.00", "76.00"],
    }
    (axes,) = figures[0].axes
    assert axes.get_xlabel() == "Shift"
    drawn = {line.get_gid(): [f"{y:.2f}".replace("nan", "-") for y in line.get_ydata()] for line in axes.lines}
    assert drawn == expected and list(axes.lines[0].get_xdata()) == [0.01, 0.1, 0.5] and axes.get_xscale() == "log"
    assert axes.collections[0].get_segments()[0][:, 1] == pytest.approx([22 - 12.706, 22 + 12.706], abs=1e-3)
    _, *rows = csv.reader(io.StringIO(files["g_strict.csv"].decode()))
    assert {row[0]: row[1:4] for row in rows} == expected and files["g_strict.pdf"]


MISTAKES = {
    "grid.shots = 5": "shots is not a list of values",
    "grid.shots = []": "shots is not a list of values",
    "grid = [1, 5]": "valid dictionary",
    "grid.method.shift = [1, 1.0]": "lists 1.0 twice",
    "grid.federation = [{ rounds = 1 }]": "lists tables",
    "grid.seed = [0, 1]": "a grid has no seeds",
    "grid.device = ['cpu', 'cuda']": "does not tell runs apart",
    "grid.shotz = [1]": "Did you mean 'shots'",
    "grid.method.shfit = [0.1]": "Did you mean 'method.shift'",
    "grid.shots = [1, 0]": "shots is 0",
    "grid.shots = [2026-01-01]": "no setting is a date",
    "grid.shots = [1]\ngrid.SHOTS = [2]": "given twice",
    "grid.shots = [1]\nsettings.shots = 2": "both in a grid and in the settings",
    "grid.shots = [1]\nvariants = [{ name = 'a', settings.shots = 2 }]": "both in a grid and in the settings",
    "grid.augment = ['none']": "so --set cannot fix it",
    GRID_OUTPUT: "has no grid to show",
    f"grid.shots = [1]\n{GRID_OUTPUT}setting = 'shot'": "Did you mean 'shots'",
    "outputs = [{ name = 's', kind = 'summary', setting = 'shots' }]": "only the kind 'grid' takes",
    f"variants = [{{ name = 'a', grid.shots = [1] }}, {{ name = 'b' }}]\n{GRID_OUTPUT}variants = ['a', 'b']": "lacks",
    f"grid.shots = {list(range(1, 502))}": "501 values, and the limit is 500",
    "".join(f"grid.k{key} = {list(range(100))}\n" for key in range(50)): "more than the limit of 500 points",
    f"seeds = {list(range(100))}\ngrid.shots = {list(range(1, 102))}": "10,100 runs, and the limit is 10,000",
}


@pytest.mark.parametrize(("text", "cause"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_in_a_grid_is_named(tmp_path, text, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        asked(tmp_path, f'methods = ["teen"]\n{text}', overrides={"augment": "crop"}).plans()


def write_plugin(folder, grid='{"shift": [0.25, 0.75], "rate": [1.0, 2.0]}'):
    (folder / "mine.py").write_text(PLUGIN.replace("GRID", grid))
    return folder / "mine.py"


@pytest.fixture(scope="module")
def tuned(lab, tmp_path_factory):
    """A folder with a plug-in that is right only at shift=0.75, and with the file of its tuning."""
    folder = tmp_path_factory.mktemp("tuned")
    words = [*lab.experiment("tune", folder / "results"), "--plugin", write_plugin(folder), "--method", "mine"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_plugins", {})
        patch.setattr(registry, "_plugin_files", set())
        assert main([*map(str, words), "--set", "method.trains=false", "--trials", "2"]) == 0
    (folder / "results/tuning/mine_folder_demo.json").rename(folder / "tuned.json")
    return folder


def request_with(tuned, lab, *more, path=None):
    registry.load_plugins([tuned / "mine.py"])
    words = ["report", *lab.experiment("table1", tuned / "results"), "--tuned", path or tuned / "tuned.json", *more]
    return experiment_request(build_parser().parse_args(list(map(str, words))))


def test_the_choice_is_run_and_reported_for_its_method_alone(tuned, lab, cli):
    content = json.loads((tuned / "tuned.json").read_text())
    assert [trial["settings"] for trial in content["trials"]] == [{"trains": False, "shift": s} for s in (0.25, 0.75)]
    own = ["--plugin", tuned / "mine.py", "--tuned", tuned / "tuned.json"]
    code, _, error = cli("sweep", *lab.experiment("table1", tuned / "results"), *own, "--methods", "mine,teen")
    assert code == 0 and "tuned for" not in error
    records = read_records(tuned / "results")
    assert {record.method: record.settings["method.shift"] for record in records} == {"mine": 0.75, "teen": 0.1}
    assert "already finished" in cli(*lab.experiment("run", tuned / "results"), *own, "--method", "mine")[2]

    request = request_with(tuned, lab, "--methods", "mine,teen")
    assert f"--tuned {tuned / 'tuned.json'}" in request.sweep_command(["mine"], [1])
    only_table = request.experiment.model_copy(update={"outputs": request.experiment.outputs[:1]})
    (_, table, _) = report.build_report(replace(request, experiment=only_table), records, {}).headline
    note = "Mine was tuned in 2 trials on held-out images of base classes: method.shift=0.75 method.trains=false."
    assert [line for line in table.notes if "tuned in" in line] == [note]

    elsewhere = [record.model_copy(update={"data_fingerprint": "other"}) for record in records]
    request = request_with(tuned, lab, "--methods", "mine")
    assert "for other images of the data set" in tuning_notes(request, collect(request, elsewhere, {})[0])[0]


def test_tune_still_prints_its_preset_and_replaces_no_other_file(tuned, lab, cli, tmp_path):
    plugin = tuned / "mine.py"
    words = [*lab.experiment("tune", tuned / "results"), "--plugin", plugin, "--method", "mine", "--trials", "2"]
    for _ in range(2):
        code, out, error = cli(*words, "--set", "method.trains=false", "--out", tmp_path / "new/t.json")
        assert code == 0 and tomllib.loads(out) == {"presets": {"demo": {"shift": 0.75}}}
    assert error.endswith(f"--tuned {tmp_path / 'new/t.json'}\n")
    assert (tmp_path / "new/t.json").read_text() == (tuned / "tuned.json").read_text()
    for place in (plugin, tmp_path):
        code, _, error = cli(*words, "--out", place)
        assert code == 2 and "Trial" not in error and "class Mine" in plugin.read_text()
    assert "nothing in the grid" in cli(*words, "--set", "method.trains=false", "--set", "method.shift=1")[2]


def edited(tuned, folder, **changes):
    (folder / "edited.json").write_text(json.dumps(json.loads((tuned / "tuned.json").read_text()) | changes))
    return folder / "edited.json"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"profile": "Laptop"}, "another profile (laptop, not demo)"),
        ({"dataset": "digits"}, "another data set (digits, not folder)"),
        ({"plugin_source": "0123456789"}, "another source of the plug-in (01234567, not "),
        ({"method_version": 7}, "another version of the method (7, not 1)"),
        ({"harness_settings": {"shots": 1}}, "other settings (shots=1)"),
    ],
)
def test_a_file_made_for_something_else_is_named(tuned, lab, tmp_path, capsys, changes, words):
    path = edited(tuned, tmp_path, **changes)
    request = request_with(tuned, lab, "--methods", "mine", path=path)
    assert f"mine was tuned for {words}" in capsys.readouterr().err
    assert f"It was tuned for {words}" in tuning_notes(request, collect(request, [], {})[0])[0]
    command = [*lab.experiment("run", tmp_path), "--method", "mine", "--tuned", path]
    assert run_plan(build_parser().parse_args(list(map(str, command)))).method_settings["shift"] == 0.75
    assert f"mine was tuned for {words}" in capsys.readouterr().err


def test_a_stated_setting_wins_over_the_choice_and_the_note_says_so(tuned, lab):
    request = request_with(tuned, lab, "--methods", "mine", "--set", "method.shift=0.5")
    assert request.plans()[0].method_settings == {"shift": 0.5, "rate": 1.0, "trains": False}
    assert tuning_notes(request, collect(request, [], {})[0])[0].endswith("replaces the tuned method.shift.")


def test_each_data_set_of_a_sweep_takes_its_own_choice(tuned, lab, tmp_path):
    def choice(dataset, shift):
        (folder := tmp_path / dataset).mkdir()
        trials = [{"settings": {"shift": shift}, "score": 1.0}]
        return ["--tuned", edited(tuned, folder, dataset=dataset, settings={"shift": shift}, trials=trials)]

    def request(*files):
        words = ["sweep", "table1b", "--profile", "laptop", "--methods", "mine", *files]
        return experiment_request(build_parser().parse_args(list(map(str, words))))

    registry.load_plugins([tuned / "mine.py"])
    two = [*choice("cifar100", 0.1), *choice("cub200", 0.2)]
    with pytest.raises(UserError, match="each of cifar100, cub200, but none for miniimagenet"):
        request(*two)
    asked = request(*two, *choice("miniimagenet", 0.3))
    shifts = {(plan.dataset, plan.method_settings["shift"]) for plan in asked.plans()}
    assert shifts == {("cifar100", 0.1), ("cub200", 0.2), ("miniimagenet", 0.3)}
    assert tuning_notes(asked, collect(asked, [], {})[0])[1].startswith("Mine was tuned for CUB-200 in 1 trial ")


def test_a_faulty_tuned_file_is_refused(tuned, lab, tmp_path, cli):
    gone = {"settings": {"gone": 1}, "score": 1.0}
    for changes, cause in [
        ({"settings": {"shift": 0.25, "trains": False}}, "not those of its best trial"),
        ({"settings": gone["settings"], "trials": [gone]}, "a setting that mine lacks"),
        ({"method": "absent"}, "add --plugin"),
        ({"profile": "lap"}, "Unknown profile"),
        ({"format_version": 2}, "format_version is 2"),
        ({"trials": []}, "at least 1 item"),
        ({"setings": {}}, "did you mean 'settings'"),
    ]:
        with pytest.raises(UserError, match=cause):
            request_with(tuned, lab, path=edited(tuned, tmp_path, **changes))
    for text, cause in [
        ("[presets.demo]", "as JSON"),
        ("[" * 9999, "as JSON"),
        ("[]", "no trials"),
        (" " * 2**20, "1 MB"),
    ]:
        (tmp_path / "text").write_text(text)
        with pytest.raises(UserError, match=cause):
            request_with(tuned, lab, path=tmp_path / "text")
    with pytest.raises(UserError, match="second file"):
        request_with(tuned, lab, "--tuned", edited(tuned, tmp_path, profile="desk"))
    code, _, error = cli(*lab.command("teen", tmp_path), "--tuned", tuned / "tuned.json")
    assert code == 2 and "the run is of teen" in error


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ("{}", "MethodInfo(grid="),
        ("[0.1]", "is no dictionary"),
        ('{"shfit": [0.1]}', "Did you mean 'shift'"),
        ('{"shift": 0.1}', "Give it a list"),
        ('{"shift": []}', "Give it a list"),
        ('{"shift": [0.1, "high"]}', "Invalid grid of mine: shift is 'high'"),
    ],
)
def test_a_plugins_faulty_grid_is_refused_before_any_trial(lab, cli, tmp_path, grid, cause):
    code, _, error = cli(
        *lab.experiment("tune", tmp_path), "--plugin", write_plugin(tmp_path, grid), "--method", "mine"
    )
    assert code == 2 and cause in error and "Trial" not in error


def test_the_manuals_grid_is_a_valid_experiment(tmp_path):
    page = (ROOT / "docs/experiments.md").read_text()
    text = re.search(r"### Grids.*?```toml\n(.*?)```", page, re.S)[1]
    assert len(asked(tmp_path, text).plans()) == 2 + 6
