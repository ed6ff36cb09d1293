"""A class order that the user gives."""

import json
from dataclasses import replace

import numpy as np
import pytest

import ffscil
import toy
from ffscil.errors import UserError
from ffscil.plan import parse_assignments, plan_run
from ffscil.protocol.scenario import build_scenario
from ffscil.runs.record import read_record
from ffscil.sweeps.experiment import Experiment, Request

KEY = "split.class_order"
ORDER = [f"class{number}" for number in (7, 2, 5, 0, 1, 6, 4, 3)]


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "my-order.txt").write_text("\n".join(ORDER))
    return path


def test_a_file_and_a_list_make_one_run_whose_record_holds_no_path(lab, cli, file, tmp_path):
    code, _, err = cli(*lab.command("fed-ncm", tmp_path / "results"), "--set", f"{KEY}={file}")
    (directory,) = tmp_path.glob("results/fed-ncm_*")
    assert code == 0 and read_record(directory).shape.class_names == ORDER, err
    assert not any("my-order" in path.read_text() for path in directory.glob("*.json"))
    assert lab.prepare("fed-ncm", tmp_path / "results", **{KEY: ORDER}).directory == directory
    common = {"dataset": "folder", "data": lab.data, "results": tmp_path / "results"}
    assert ffscil.run("fed-ncm", "demo", settings=toy.SETTINGS | {KEY: file}, **common) == directory
    assert ffscil.load_model(directory).predict(lab.data / "test/class2/test0.png") == ["class2"]


def test_an_experiment_can_sweep_files_of_orders(file):
    experiment = Experiment.model_validate({"methods": ["fed-ncm"], "grid": {KEY: [str(file), "b,a"]}})
    plans = Request("mine.toml", experiment.with_grids_spelt_out(), "demo", seeds=[0]).plans()
    assert [plan.settings.split.class_order for plan in plans] == [ORDER, ["b", "a"]]
    assert plans[0].title.endswith(f"{KEY}=class7,class2,class5,...") and json.dumps(ORDER) in plans[0].command


@pytest.mark.parametrize(
    "text", ["\ufeffb b\r\n\r\n a\r\n", '# My order\n"b b";;\n"a";;\n;;\n', "b b, a\n", "b b\ta", "b b,\na,\n"]
)
def test_a_file_is_read_as_people_save_it(file, text):
    file.write_bytes(text.encode())
    assert parse_assignments([f"{KEY}={file}"]) == {KEY: ["b b", "a"]}


def test_names_may_be_numbers_or_differ_in_case_and_spacing(lab):
    for text in ("[3, 1]", "3,1"):
        plan = plan_run("fed-ncm", "demo", overrides=parse_assignments([f"{KEY}={text}"]))
        assert plan.settings.split.class_order == ["3", "1"]
    loose = [name.replace("class", "Class ") for name in ORDER]
    assert lab.untrained("fed-ncm", **{KEY: loose}).method.shape.class_names == ORDER


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({KEY: ["clsas7", *ORDER[1:]]}, "'clsas7', which is no class of this data. Did you mean 'class7'?"),
        ({KEY: [*ORDER, "CLASS2"]}, "more than once. Keep one of each:\n  class2"),
        ({KEY: ORDER[:-2]}, "leave them out:\n  class3\n  class4"),
        ({KEY: ORDER, "split.shuffle_classes": True}, "would undo split.class_order"),
        ({KEY: "absent.txt"}, "Cannot read absent.txt"),
        ({KEY: ","}, "names no class"),
    ],
)
def test_a_mistake_is_named_before_any_training(lab, cli, tmp_path, changes, message):
    code, _, err = cli(*lab.command("fed-ncm", tmp_path, **changes))
    assert code == 2 and message in err and not list(tmp_path.glob("*/checkpoint"))


def test_a_servers_settings_open_no_file(file):
    with pytest.raises(UserError, match="should be a valid list"):
        plan_run("fed-ncm", "demo", overrides={KEY: str(file)})


@pytest.mark.parametrize("given", [{"task_sizes": [4, 4]}, {"listed": np.arange(8)}])
def test_data_that_gives_each_class_its_task_takes_no_order(lab, given):
    run = lab.prepare("fed-ncm", **{KEY: ORDER})
    with pytest.raises(UserError, match="each class its task"):
        build_scenario(replace(run.dataset, **given), run.plan.settings)
