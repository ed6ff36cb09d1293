"""Settings and experiment files: what they mean, their limits, and that no input ends in a traceback."""

import json
import random
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest

from ffscil import registry
from ffscil.cli.arguments import experiment_request
from ffscil.cli.main import build_parser
from ffscil.errors import UserError
from ffscil.io import limits
from ffscil.io.text import read_toml
from ffscil.plan import parse_assignments, plan_run
from ffscil.settings import RunSettings, validated
from ffscil.studies.fedtpg.settings import TpgSettings
from ffscil.studies.onboarding.settings import OnboardingSettings
from ffscil.studies.one_round.settings import OneRoundSettings
from ffscil.sweeps.experiment import experiment_files, load_experiment
from paths import ROOT


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "mine.toml").write_text(text, "utf-8")
        return str(tmp_path / "mine.toml")

    return save


def request(source, *words):
    return experiment_request(build_parser().parse_args(["sweep", source, "--profile", "demo", *words]))


def test_valid_toml_means_what_the_standard_says(saved):
    draw, valid = random.Random(0), 0
    pieces = ["\\", "\\\\", "\\n", "\\t", "\\u00e9", "\\U0001F600", "eta", '"', "'", "#", "\n", " ", "=", "[", "C:"]
    for _ in range(400):
        quote = draw.choice(['"', "'", '"""', "'''"])
        text = f"about = {quote}{''.join(draw.choices(pieces, k=draw.randrange(6)))}{quote}\n"
        try:
            expected = tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            continue
        valid += 1
        assert read_toml(Path(saved(text))) == expected
    assert valid > 150


def test_latex_needs_single_quotes(saved):
    assert load_experiment(saved(r"about = '$\eta \times 2$.'")).about == r"$\eta \times 2$."
    with pytest.raises(UserError, match=r"line 1.*between 'single quotes'"):
        load_experiment(saved(r'about = "$\eta \times 2$."'))


@pytest.mark.parametrize("path", [r"'models\vit.pt'", r'"new\best.pt"', r'"new\\best.pt"'])
def test_windows_paths_are_found(saved, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    file = Path(path[1:-1].replace("\\", "/"))
    file.parent.mkdir()
    file.touch()
    (in_file,) = request(saved(f'methods = ["teen"]\nsettings.backbone.weights = {path}')).plans()
    (in_command,) = request(saved('methods = ["teen"]'), "--set", f"backbone.weights={path}").plans()
    assert Path(in_file.settings.backbone.weights) == Path(in_command.settings.backbone.weights) == file


@pytest.mark.parametrize("line", ["methods: teen", "seeds 0, 1", "seed", "- seeds", "Bob's study", "実験"])
def test_a_line_without_a_value_is_named(saved, line):
    with pytest.raises(UserError, match=r"line 2.*key = value, or put # in front"):
        load_experiment(saved(f'# My study\n{line}\nabout = "x"'))


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        ('methods = ["teen"]\nsettings.method.shfit = 0.9', ["--methods", "teen"], "mean 'method.shift'"),
        ("settings.method.shfit = 0.9", ["--methods", "teen"], "mean 'method.shift'"),
        ('variants = [{name = "a", settings.method.shfit = 0.9}]', ["--methods", "teen"], "mean 'method.shift'"),
        ('variants = [{name = "a", settings.method.ridge = 1}]', ["--methods", "teen"], "no chosen method"),
        ('variants = [{name = "a", methods = ["teen"], settings.method.ridge = 1}]', [], "no chosen method"),
        ('methods = ["teen"]\nsettings.method.ridge = 1', [], "no chosen method"),
        ('methods = ["teen"]', ["--set", "method.ridge=1"], "no chosen method"),
        ('methods = ["teen"]', ["--set", "shift=1"], "mean 'method.shift'"),
        ('metods = ["teen"]', [], "mean 'methods'"),
        ('reference = "uop"', [], "mean 'uopp'"),
        ('variants = [{name = "a", dataset = "cub20"}]', [], "mean 'cub200'"),
        ("settings = {shots = 1, Shots = 2}", [], "given twice"),
        ("settings.method.ridge = 2020-01-01", [], "date"),
        ("seeds = [0, 1]\nsettings.seed = 7", [], "both"),
        ('variants = [{name = "a", settings.seed = 7}]', [], "sets a seed"),
        ("seeds = [0]", ["--seeds", "0,1", "--set", "seed=1"], "different seeds"),
        ("seeds = [0]", ["--set", "seed=0,1"], "--seeds"),
        ("seeds = [0]", ["--set", "data.encoding=windows"], "no encoding"),
        ("seeds = [0]", ["--set", "federation.rounds=1000000000"], "limit is 10,000"),
        ("seeds = [0]", ["--set", "federation.clients=1000000000"], "limit is 10,000"),
        ("seeds = [0]", ["--set", "backbone.size=100000"], "limit is 2,048"),
        ("seeds = [0]", ["--set", "data.image_side=100000"], "limit is 2,048"),
        ("seeds = [0]", ["--set", "split.ways=1000000000"], "limit is 1,000,000"),
        ("seeds = [0]", ["--set", "shots=" + "[" * 5000], "levels of nesting"),
        pytest.param(f"seeds = {[*range(3000)]}", [], "limit is 500", id="seeds"),
        pytest.param(f"seeds = {[*range(400)]}\nvariants = [{{name='a'}}, {{name='b'}}]", [], "runs, and", id="runs"),
        pytest.param("".join(f"[[variants]]\nname='{n}'\n" for n in range(600)), [], "limit is 500", id="variants"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, [], "levels of nesting", id="lists"),
        pytest.param("settings = " + "{a=" * 5000 + "1" + "}" * 5000, [], "levels of nesting", id="tables"),
        pytest.param("settings" + '."a"' * 5000 + " = 1", [], "levels of nesting", id="dots"),
        pytest.param("a = " + "[" * 21 + "]" * 21, [], "levels of nesting", id="just too deep"),
        pytest.param("seeds = [" + "9" * 5000 + "]", [], "one key or number", id="digits"),
        pytest.param("#" * limits.TOML_BYTES + "\n", [], "limit of 1 MB", id="bytes"),
    ],
)
def test_mistakes_are_refused_by_name(saved, cli, tmp_path, text, words, cause):
    code, _, error = cli("sweep", saved(text), "--profile", "demo", "--results", tmp_path / "r", "--dry-run", *words)
    assert code == 2 and cause in error and not (tmp_path / "r").exists()


def test_a_part_of_a_files_methods_may_be_run(saved):
    source = saved('methods = ["fed-ncm", "teen"]\nvariants = [{name = "a", settings.method.shift = 0.9}]')
    assert [plan.method.name for plan in request(source, "--methods", "fed-ncm").plans()] == ["fed-ncm"]


def test_the_command_that_fills_a_table_is_accepted(saved):
    asked = request(saved("seeds = [0]"), "--methods", "fed-ncm,teen", "--set", "method.shift=0.9")
    filling = experiment_request(build_parser().parse_args(shlex.split(asked.sweep_command(["fed-ncm"], [0]))[1:]))
    assert filling.plans() == asked.plans()


def test_names_in_an_experiment_may_be_spelt_as_in_tables(saved):
    text = 'reference = "Fed-NCM"\nvariants = [{name = "a", dataset = "CIFAR-100"}, {name = "b", dataset = "cub200"}]'
    asked = request(saved(text), "--dataset", "cifar100")
    assert asked.experiment.reference == "fed-ncm" and [variant.name for variant in asked.variants()] == ["a"]


@pytest.mark.parametrize("name", experiment_files())
def test_the_built_in_experiments_take_the_settings_of_all_tables(name):
    asked = request(name, "--methods", "uopp,fed-ncm", "--set", "method.ode_steps=1")
    assert all(plan.method_settings.get("ode_steps", 1) == 1 for plan in asked.plans())


@pytest.mark.parametrize(
    ("text", "words", "seeds"),
    [
        ("settings.seed = 7", [], [7]),
        ("settings.seed = 7", ["--set", "Seed=1"], [1]),
        ("settings.seed = 7", ["--seeds", "2,3"], [2, 3]),
        ("seeds = [0, 1]", ["--set", "seed=1"], [1]),
    ],
)
def test_a_stated_seed_is_the_one_that_runs(saved, text, words, seeds):
    assert [plan.settings.seed for plan in request(saved(text), "--methods", "teen", *words).plans()] == seeds


def test_a_report_uses_the_seed_that_its_caption_names(saved, lab, cli, tmp_path):
    words = lab.experiment(saved('methods = ["fed-ncm"]\nsettings.seed = 7'), tmp_path / "r")
    assert cli("sweep", *words)[0] == cli("sweep", *words, "--set", "seed=1")[0] == 0

    def report(*more):
        return cli("report", *words, "--out", tmp_path / "out", *more)[1]

    assert "1 seed" in (own := report()) and "seed=7" in own
    assert "1 seed" in (other := report("--set", "seed=1")) and "seed=1" in other
    assert "2 seeds" in (both := report("--seeds", "1,7")) and "seed=" not in both


def unbounded(schema, key=""):
    """The keys of the numbers and lists that have no upper limit."""
    if isinstance(schema, list):
        return [found for part in schema for found in unbounded(part, key)]
    if not isinstance(schema, dict):
        return []
    has_limit = schema.keys() & {"maximum", "exclusiveMaximum", "maxItems", "enum"}
    own = [key] if schema.get("type") in ("integer", "number", "array") and not has_limit else []
    return own + [found for name, part in schema.items() for found in unbounded(part, schema.get("title", key))]


def test_every_number_and_list_has_a_limit():
    methods = [entry.load().Settings for entry in registry.built_in_methods().values()]
    for model in (*methods, TpgSettings, OnboardingSettings, OneRoundSettings):
        assert set(unbounded(model.model_json_schema())) <= {"Arriving"}, model  # its numbers are classes' names
    assert unbounded(RunSettings.model_json_schema()) == ["Base Classes", "Ways"]  # their validator has the limit


def test_presets_and_grids_are_within_the_limits():
    for entry in registry.built_in_methods().values():
        info = entry.info
        for values in (*info.presets.values(), {key: max(tried) for key, tried in info.grid.items()}):
            assert validated(entry.load().Settings, info.defaults | values)


VALUES = [
    *("0", "1", "-1", "3", "1e400", "nan", "-inf", "0.5", "9" * 150, "0x" + "f" * 150, "true", "2020-01-01"),
    *('""', '"auto"', '"~nobody-here/w.pt"', r'"\u0000"', r'"a\b"', r'"\q"', json.dumps("x" * 300), '"猫"'),
    *("1,2", "1 # 2", "12:00:00"),
    *("[]", "[1, 2]", "[[1]]", '["teen"]', "[2020-01-01]", "{}", "{a = 1}", "[{a = 12:00:00}]", "[{name = 'a'}]", '"'),
]  # fmt: skip


def test_any_setting_gives_a_plan_or_a_refusal():
    draw, planned = random.Random(2), 0
    keys = [*plan_run("teen", "demo").flat, "method", "split", "a.b.c", ".", "Federation.Rounds"]
    for _ in range(800):
        assignments = [f"{draw.choice(keys)}={draw.choice(VALUES)}" for _ in range(draw.choice([1, 1, 2]))]
        try:
            plan = plan_run("teen", "demo", None, parse_assignments(assignments))
            assert plan.title.startswith("teen") and plan.command.startswith("ffscil run")
            planned += 1
        except UserError as error:
            assert str(error).endswith(".")
    assert planned > 50


def test_any_experiment_file_gives_a_plan_or_exit_2(saved, cli, tmp_path):
    draw, codes = random.Random(3), []
    keys = ["about", "methods", "seeds", "reference", "floor", "variants", "outputs", "name", "dataset", "settings"]
    keys += [f"settings.{key}" for key in ("seed", "shots", "method", "method.shift", "backbone.weights", "device")]
    others = ["[[variants]]\nname = 'a'", "[[outputs]]", "[settings]", "A title", "seeds: 1", "\\", "'''", "\0", "["]
    for _ in range(120):
        lines = [f"{draw.choice(keys)} = {draw.choice(VALUES)}" for _ in range(draw.choice([1, 1, 2]))]
        lines.insert(draw.randrange(2), draw.choice([*others, *[""] * 20]))
        words = ["--profile", "demo", "--methods", "teen", "--results", tmp_path / "r", "--dry-run"]
        codes.append(cli("sweep", saved("\n".join(lines)), *words)[0])
    assert set(codes) == {0, 2}


@pytest.mark.parametrize(
    "settings",
    [
        ['backbone.weights="/my models/a=b.pt"', "shots=1"],
        ["a='two  spaces'", "b=[1, 2]", 'c=["x ] y", "z"]', "d=it's", "e=Bob's"],
        ['a="$(shell echo ran) `echo ran` $HOME; *"', r"b=C:\models\w.pt"],
    ],
)
def test_make_keeps_a_quoted_setting_whole(tmp_path, settings):
    (tool := tmp_path / "ffscil").write_text('#!/bin/sh\n[ "$1" = report ] || printf "%s\\n" "$@" >&2\n')
    tool.chmod(0o755)
    words = ["make", "-o", ".venv/installed", "table1", f"BIN={tmp_path}", f"SET={' '.join(settings)}"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stderr.splitlines()[4:] == [word for setting in settings for word in ("--set", setting)]
