import csv
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from avalanche.training.plugins import EWCPlugin
from avalanche.training.regularization import LearningWithoutForgetting
from avalanche.training.utils import ParamData

import toy
from ffscil.errors import UserError
from ffscil.registry import studies
from ffscil.studies.onboarding.bundle import read_bundle
from ffscil.studies.onboarding.csv_table import read_table
from ffscil.studies.onboarding.data import Table, split
from ffscil.studies.onboarding.federation import (
    Records,
    fisher_sums,
    histogram_quantile,
    layer,
    logits,
    novelty,
    score_histogram,
)
from ffscil.studies.onboarding.joining import Screening, ewc_loss, expand, group, lwf_loss, retain
from ffscil.studies.onboarding.settings import OnboardingSettings
from ffscil.studies.onboarding.study import matched_classes
from ffscil.studies.record import read_study_records
from tex import check_report

SETTINGS = OnboardingSettings(**studies()["onboarding"]["defaults"])
SMALL = {
    "arriving": 2,
    "rounds": 5,
    "width": 32,
    "bottleneck": 4,
    "grid_side": 1,
    "lwf_weights": [1.0],
    "ewc_weights": [1.0],
}
NAMES = ["=a", "b & c", "d", "y", "z"]
COLUMNS = [f"f{number}" for number in range(6)]


def blobs(classes, count, seed):
    return np.random.default_rng(seed).normal(10 * np.eye(6)[np.repeat(classes, count)], 0.5).round(3).tolist()


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory, isolated):
    from ffscil.cli.main import main

    root = tmp_path_factory.mktemp("onboarding")
    rows = [[*row, name] for row, name in zip(blobs(range(5), 60, 0), np.repeat(NAMES, 60), strict=True)]
    data = write(root / "data.csv", [[*COLUMNS, "Condition"], *rows])
    words = [
        "onboarding",
        "--profile",
        "demo",
        "--seeds",
        "0",
        "--data",
        str(data),
        "--results",
        str(root),
        *toy.flags(SMALL),
    ]
    assert main(["sweep", *words]) == 0
    (record,) = read_study_records(root, "onboarding")
    return SimpleNamespace(words=words, record=record, bundle=next(root.rglob("bundle.safetensors")))


def test_novelty_by_hand():
    assert novelty(torch.tensor([[4.0, 3.0], [1.0, 9.0]]), torch.tensor([2.0, 1.0])).tolist() == [2, 0.5]


def test_summed_histograms_give_the_pooled_quantile():
    scores = torch.arange(1.0, 101)
    assert 95 <= histogram_quantile(score_histogram(scores[:30]) + score_histogram(scores[30:]), 0.95) < 96


def test_lwf_by_hand_and_against_avalanche():
    found = lwf_loss(torch.tensor([[2 * math.log(3), 0, 50]]), torch.zeros(1, 2))
    assert found == pytest.approx(0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.25))
    new, old = torch.randn(7, 6), torch.randn(7, 4)
    torch.testing.assert_close(lwf_loss(new, old), LearningWithoutForgetting()._distillation_loss(new, old, range(4)))


def test_ewc_by_hand_and_against_avalanche():
    one = {"w": torch.tensor([1.0, 2.0])}
    assert ewc_loss({"w": torch.tensor([3.0, 1.0])}, one, one) == 6
    model, plugin = torch.nn.Linear(3, 2), EWCPlugin(ewc_lambda=1)
    weights = dict(model.named_parameters())
    anchors, fisher = ({name: torch.rand_like(tensor) for name, tensor in weights.items()} for _ in range(2))
    for kept, values in ((plugin.saved_params, anchors), (plugin.importances, fisher)):
        kept[0] = {name: ParamData(name, value.shape, init_tensor=value) for name, value in values.items()}
    strategy = SimpleNamespace(
        model=model, loss=torch.zeros(()), device="cpu", clock=SimpleNamespace(train_exp_counter=1)
    )
    plugin.before_backward(strategy)
    torch.testing.assert_close(ewc_loss(weights, anchors, fisher), strategy.loss)


def test_fisher_sums_square_each_records_gradient():
    model = (
        layer("first", 3, 4)
        | layer("second", 4, 4)
        | layer("old", 4, 2)
        | {"mean": torch.zeros(3), "deviation": torch.ones(3)}
    )
    records = Records(torch.randn(70, 3), torch.randint(2, (70,)))
    errors = logits(model, records.values).softmax(1) - torch.eye(2)[records.labels]
    torch.testing.assert_close(fisher_sums(model, records)["old.bias"], errors.square().sum(0))


@pytest.mark.parametrize("count", [1, 2, 4])
def test_grouping_finds_separate_blobs(count):
    groups = group(torch.tensor(blobs(range(count), 24, count)), SETTINGS).view(count, 24)
    assert sorted(row[row >= 0].unique().tolist() for row in groups) == [[number] for number in range(count)]


def test_one_long_cloud_is_rarely_split():
    clouds = torch.randn(6, 24, 5) * 0.3 ** torch.arange(5)
    assert sum(int(group(cloud, SETTINGS).max() > 0) for cloud in clouds) <= 1


@pytest.mark.parametrize(("count", "expected"), [(0, []), (3, [-1] * 3), (5, [0] * 5)])
def test_grouping_few_or_equal_records(count, expected):
    assert group(torch.ones(count, 6), SETTINGS).tolist() == expected


def test_matching_gives_each_class_one_group():
    groups, labels = torch.tensor([0, 0, 0, 1, 1, 2, -1]), torch.tensor([8, 8, 7, 8, 0, 7, 7])
    assert matched_classes(groups, labels, 3, [7, 8]) == [8, -1, 7]


def test_the_most_familiar_accepted_records_are_retained():
    scores = torch.tensor([3.0, 1, 2, 9, 1])
    kept = retain(torch.arange(5), Screening(scores, scores > 5, None, torch.eye(3)[[0, 0, 0, 2, 1]]), 2)
    assert sorted(zip(kept.values.tolist(), kept.labels.tolist(), strict=True)) == [(1, 0), (2, 0), (4, 1)]


@pytest.mark.parametrize("seed", range(6))
def test_splits_are_disjoint_blocks(seed):
    table = Table(["row"], ["a", "b", "c"], list(torch.arange(180.0).view(3, 60, 1)), 2)
    parts = split(table, SETTINGS, seed, torch.device("cpu"))
    blocks = [
        set((part.values[:, 0] // 10).tolist()) for part in (*parts.sites, parts.pool, parts.validation, parts.test)
    ]
    assert sum(map(len, blocks)) == len(set().union(*blocks))
    assert all(site.labels.max() == 1 for site in parts.sites) and parts.pool.labels.bincount().tolist() == [6, 6, 24]


@pytest.mark.parametrize(
    ("method", "moved"), [("global", {"second"}), ("local", {"first", "second"}), ("dual", {"second"})]
)
def test_old_outputs_stay_frozen(study, method, moved):
    state, arrivals = read_bundle(study.bundle).state, Records(torch.tensor(blobs([3], 5, 1)), torch.full((5,), 3))
    before = {name.removeprefix("model/"): tensor for name, tensor in state.items()}
    after = expand(state, arrivals, 1, arrivals[:0], method, SETTINGS)[-1]
    assert {name.partition(".")[0] for name in toy.changed(before, after)} == moved


def test_the_study_admits_separate_classes(study, cli, tmp_path):
    figures = study.record.figures
    assert figures["screening"]["experts"] > 0.95 and figures["grouping"]["groups"] == 2
    assert min(figures["end_to_end"]["dual"][side] for side in ("old", "new")) > 90
    assert cli("report", *study.words, "--out", tmp_path)[0] == 0
    check_report(tmp_path, "csv_accuracy", "csv_tradeoff")


def test_a_site_joins_from_the_bundle_alone(study, cli, tmp_path):
    rows = [["note", *row[::-1]] for row in blobs([0, 1, 2, 4, 4, 4], 8, 2)]
    records = write(tmp_path / "site.csv", [["remark", *(name.upper() for name in COLUMNS[::-1])], *rows])

    def answers(bundle, folder):
        assert cli("onboard", bundle, records, "--out", tmp_path / folder)[0] == 0
        return [row["class"] for row in csv.DictReader((tmp_path / folder / "answers.csv").open())]

    expected = ["'=a"] * 8 + ["b & c"] * 8 + ["d"] * 8 + ["new-1"] * 24
    assert answers(study.bundle, "first") == expected == answers(tmp_path / "first" / "bundle.safetensors", "again")
    assert "would replace an input" in cli("onboard", study.bundle, records, "--out", study.bundle.parent)[2]
    write(records, [COLUMNS[:4], [1, 2, 3, 4]])
    assert "lacks the columns: f4, f5" in cli("onboard", study.bundle, records)[2]
    (damaged := tmp_path / "damaged").write_bytes(study.bundle.read_bytes()[:-4] + b"\1\2\3\4")
    assert "checksum" in cli("onboard", damaged, records)[2]


@pytest.mark.parametrize(
    "text",
    [
        "a,b,label\n1234.5,-2,x\n0.25,3e2,y\n",
        "\ufeffsep=;\r\nMeasurements;;\r\n\r\na;b;label\r\n1.234,5;\u22122;x\r\n;;\r\n0,25;3,0E+02;y\r\n",
        '# exported\n,label,b,a,\n0,x,-2,"1,234.5",\n1,y,300,.25,\n',
        "A\tB\tLabel\n1 234,5\t-2\tx\nA\tB\tLabel\n0,25\t300\ty",
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    (path := tmp_path / "table.csv").write_bytes(text.encode())
    table = read_table(path)
    assert table.numbers(["a", "b"]).tolist() == [[1234.5, -2], [0.25, 300]]
    assert table.texts(table.label_column("")) == ["x", "y"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n3,\n5,6\n", "line 3: 'b' is empty"),
        ("a,b\n1,2\n3,NaN\n", "line 3: 'NaN'"),
        ("a;b\n1,234;2\n", "decimals or thousands"),
        ("a;b\n1,5;2.5\n", "'2.5'"),
        ("a,b\n1,2\n1,2\n1,2,3\n", "more cells"),
        ("a,A,b\n1,2,3\n", "2 columns named"),
        ("1.5,2\n3,4\n", "no header"),
        ("", "no header"),
    ],
)
def test_doubtful_tables_are_refused(tmp_path, text, cause):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_table(path).numbers(["a", "b"])


def test_with_no_arriving_class_the_bundle_has_them_all(study, cli, tmp_path):
    words = [*study.words, "--set", "arriving=0", "--results", tmp_path]
    code, directory, _ = cli("sweep", *words)
    assert code == 0 and read_bundle(tmp_path / directory.strip()).classes == NAMES
    assert "The base federation" in cli("report", *words, "--out", tmp_path / "out")[1]
    assert read_bundle(tmp_path / directory.strip()).state["classes/counts"].tolist() == [60] * 5


def test_only_the_output_of_an_earlier_onboarding_is_replaced(study, cli, tmp_path):
    records = write(tmp_path / "site.csv", [COLUMNS, *blobs([0], 3, 2)])
    for name in ("answers.csv", "bundle.safetensors"):
        (folder := tmp_path / name.partition(".")[0]).mkdir()
        (folder / name).write_text("mine")
        code, _, said = cli("onboard", study.bundle, records, "--out", folder)
        assert code == 2 and name in said and [path.read_text() for path in folder.iterdir()] == ["mine"]
    assert [cli("onboard", study.bundle, records)[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "counter",
    [
        lambda row: row + 500 * (row // 60),
        lambda row: row % 60,
        lambda row: 900 - 3 * row,
        lambda row: 1_700_000_000 + 10 * row,
    ],
)
def test_ids_and_times_are_never_learned(cli, tmp_path, counter):
    rows = [[counter(at), *row, NAMES[at // 60]] for at, row in enumerate(blobs(range(5), 60, 0))]
    data = write(tmp_path / "data.csv", [["Weld", *COLUMNS, "label"], *rows])
    words = ["sweep", "onboarding", "--profile", "demo", "--data", data, "--results", tmp_path, "--dry-run"]
    code, _, said = cli(*words)
    assert code == 2 and """--set 'ignore_columns=["Weld"]'""" in said
    assert cli(*words, "--set", 'ignore_columns=["Weld"]')[0] == 0


def test_two_possible_label_columns_are_not_guessed_between(tmp_path):
    table = read_table(write(tmp_path / "data.csv", [["x", "y", "Class", "Fault"], [0.5, 2, 1, "ball"]]))
    with pytest.raises(UserError, match="class, fault"):
        table.label_column("")
    assert table.label_column("", ["Class"]) == table.label_column("fault") == "Fault"
