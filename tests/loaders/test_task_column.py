"""A manifest's `task` column, and the sites of its test images."""

import random

import numpy as np
import pytest

import toy
from ffscil.errors import UserError
from ffscil.images.dataset import load_dataset
from ffscil.io.files import hash_json
from ffscil.plan import plan_run
from ffscil.protocol.scenario import build_scenario
from ffscil.settings import DataSettings

TASKS = {"class5": 0, "class7": 0, "class2": 0, "class6": 0, "class0": 1, "class1": 2, "class3": 2, "class4": 2}
ARRIVAL = ["class2", "class5", "class6", "class7", "class0", "class1", "class3", "class4"]


@pytest.fixture
def manifest(lab, tmp_path):
    """Writes a manifest of the toy images. `cell` gives the last column from an image's path."""

    def write(cell, heading="task"):
        rows = [
            f"{path};{path.parent.name};{path.parent.parent.name};{cell(path)}"
            for path in sorted(lab.data.rglob("*.png"))
        ]
        (tmp_path / "list.csv").write_text("\n".join([f"path;label;split;{heading}", *rows]))
        return tmp_path / "list.csv"

    return write


def typed_as(*texts):
    return lambda path: texts[TASKS[path.parent.name]]


def load(path):
    return load_dataset("folder", path, DataSettings(image_side=32))


def tasks_of(dataset, **settings):
    shape = build_scenario(dataset, plan_run("fed-ncm", "demo", "folder", settings).settings).shape
    return [shape.class_names[task.classes] for task in shape.tasks]


@pytest.mark.parametrize(
    "texts",
    [
        ("1", "2", "3"),
        ("2", "10", "100"),
        ("0.0", "1,00", "02"),
        ("Task 1", "task_2", "T3"),
        ("Base", "1", "session 2"),
        ("base task", "Novel 9", "novel-10"),
        ("week 9", "Week 10", "WEEK#11"),
        ("2023-12-31", "2024/2/1", "2024-10-01 00:00:00"),
        ("initial", "2024-09", "2024-10"),
    ],
    ids="/".join,
)
def test_tasks_as_people_type_them_give_the_same_data(manifest, texts):
    plain = load(manifest(typed_as(0, 1, 2))).fingerprint()
    dataset = load(manifest(typed_as(*texts), "Task No."))
    assert tasks_of(dataset) == [ARRIVAL[:4], ARRIVAL[4:5], ARRIVAL[5:]]
    assert dataset.fingerprint() == plain


def test_any_tasks_arrive_as_given_if_one_row_of_a_class_names_them(manifest):
    chance = random.Random(0)
    for _ in range(5):
        tasks = dict(zip(chance.sample(sorted(TASKS), 8), [0, 30, *chance.choices(range(30), k=6)], strict=True))
        dataset = load(manifest(lambda path, tasks=tasks: tasks[path.parent.name] if path.stem == "train3" else ""))
        wanted = [sorted(name for name in tasks if tasks[name] == task) for task in sorted(set(tasks.values()))]
        assert tasks_of(dataset) == wanted
        rows = np.flatnonzero(dataset.train.labels >= 0)
        assert all(dataset.class_names[dataset.train.labels[row]] in dataset.train.images.name(row) for row in rows)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (typed_as("dents", "rust", "cracks"), "line 2: the task 'rust' does not say when it arrives"),
        (typed_as("0", "01/02/2024", "2"), "the task '01/02/2024' does not say when"),
        (typed_as("0", "-1", "2"), "the task '-1' does not say when"),
        (typed_as("0", "1.5", "2"), "the task '1.5' does not say when"),
        (typed_as("day 1", "week 1", "day 2"), "'week 1' on line 2 and the task 'day 2' on line 7 cannot be put"),
        (typed_as("base", "0", "1"), "'0' could be the base task"),
        (typed_as("", "1", "1"), "none to these: class2, class5, class6, class7"),
        (lambda path: int(path.stem == "test1"), "'class0' has the task '0' on line 2, and '1' on line 3"),
    ],
)
def test_an_unclear_task_is_named(manifest, cell, cause):
    with pytest.raises(UserError, match=cause):
        load(manifest(cell))


def test_settings_may_repeat_the_column_but_not_contradict_it(manifest):
    dataset = load(manifest(typed_as("base", "novel", "novel")))
    assert tasks_of(dataset, **{"split.base_classes": 4, "split.ways": 4}) == [ARRIVAL[:4], ARRIVAL[4:]]
    for key, value in {"split.base_classes": 5, "split.ways": 2, "split.shuffle_classes": True}.items():
        with pytest.raises(UserError, match=f"task column gives 4 base classes.* but {key}"):
            tasks_of(dataset, **{key: value})
    assert tasks_of(load(manifest(typed_as(0, 1, 2))), **{"split.few_shot_tasks": 1}) == [ARRIVAL[:4], ["class0"]]


def test_only_a_column_that_divides_the_classes_changes_the_fingerprint(lab, manifest, capsys):
    folders = load(lab.data)
    parts = [(part.images.fingerprint(), part.labels.tolist()) for part in (folders.train, folders.test)]
    released = hash_json([folders.class_names, 32, parts, [None, None]])
    for cell, heading in ((typed_as(0, 1, 2), "remark"), (lambda _: "", "task"), (lambda _: "sorting", "task")):
        assert load(manifest(cell, heading)).fingerprint() == released
    assert "has only one value" in capsys.readouterr().err
    # These two keep the order of the names, and differ only in where the base task ends.
    split = [load(manifest(lambda path, at=at: int(path.parent.name >= at))) for at in ("class3", "class4")]
    assert len({released, *(dataset.fingerprint() for dataset in split)}) == 3


def test_label_files_may_give_the_tasks(tmp_path):
    toy.write_folders(tmp_path, ["ant", "bee", "cat"], train=5, test=1)
    for split in ("train", "test"):
        paths = sorted((tmp_path / split).rglob("*.png"))
        rows = [f"{p.parent.name}/{p.name},{p.parent.name.upper()},{int(p.parent.name == 'ant')}" for p in paths]
        (tmp_path / split / "metadata.csv").write_text("\n".join(["file_name,label,task", *rows]))
    assert tasks_of(load(tmp_path)) == [["bee", "cat"], ["ant"]]


def test_tuning_and_data_check_follow_the_column(manifest, cli, tmp_path):
    path = manifest(typed_as(0, 1, 2))
    assert tasks_of(load(path), **{"tuning.enabled": True}) == [ARRIVAL[:3], ARRIVAL[3:4]]
    code, printed, _ = cli("data", "check", path, "--set", "data.image_side=32", "--out", tmp_path)
    rows = [line.split() for line in printed.splitlines() if line.startswith("class")]
    assert code == 0 and [(name, int(task)) for name, task, *_ in rows] == [(name, TASKS[name]) for name in ARRIVAL]
    assert "4 base classes, then few-shot tasks of 1, 3 classes, as the data's task column says" in printed


def test_a_test_image_counts_for_its_site_however_that_is_spelt(manifest):
    typed = {"test0": "plant_a", "test1": "Depot", "test2": "", "test3": "Plant B", "test4": "depot"}
    dataset = load(
        manifest(lambda path: typed.get(path.stem, "Plant A" if path.stem < "train4" else "Plant B"), "site")
    )
    sites = dataset.named_sites
    assert sites.names == ["Plant A", "Plant B", "Depot"]
    assert sites.of_row[dataset.test.labels == 0].tolist() == [0, 2, -1, 1, 2]


def test_sites_refuse_an_order_that_they_would_not_follow(manifest):
    path = manifest(lambda path: f"north;{TASKS[path.parent.name]}", "client;task")
    with pytest.raises(UserError, match="has a task column, but all sites share one order"):
        load_dataset("sites", path)
