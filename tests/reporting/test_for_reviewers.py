"""The confusion matrix, the t-SNE picture, the accuracy after each round, and FLOPs in the table of costs."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

import ffscil
from ffscil.protocol import evaluation
from ffscil.protocol.history import RoundScore, Score, Session
from ffscil.reporting.report import build_report
from ffscil.reporting.sources.run_files import ClassFeatures, RunFiles
from ffscil.runs.record import Flops, TaskFlops
from ffscil.tasks import Task
from reports import as_reference, assert_fits_a_paper, drawn, keep_drawings, notes_of, plan, request, rows_of

SCORED = {"evaluation.every_round": True}
PLUGIN = """
from ffscil.method import MethodInfo
from ffscil.methods.fed_ncm import FedNCM

class Mine(FedNCM):
    info = MethodInfo("mine", "Mine")

    def embed(self, state, images):
        return images.float().mean((2, 3))

class Silent(FedNCM):
    info = MethodInfo("silent", "Silent")

    def describe_upload(self, phase):
        return None
"""


@pytest.fixture
def drawings(monkeypatch):
    return keep_drawings(monkeypatch)


@pytest.mark.parametrize("is_old", [False, True])
def test_the_confusion_matrix_is_whole_or_its_caption_says_what_it_lacks(fake, drawings, is_old):
    labels, answers = np.repeat(np.arange(30), 50), np.random.default_rng(0).integers(30, size=1500)
    expected, record = confusion_matrix(labels, answers), fake(plan("teen"), [50])
    found = evaluation.breakdown(SimpleNamespace(named_sites=None), np.arange(1500), labels, answers)
    found.confusions = found.confusions[: 200 if is_old else None]
    score = Score(correct=expected.diagonal().tolist(), routed=None, novel_loss=None)
    session = Session(total=[50] * 30, protocols={"strict": score}, by_batch_size={}, breakdown=found)
    shape = replace(record.shape, class_names=list(map(str, range(30))), tasks=[Task(0, 0, 30, 1)])
    build_report(
        request(kind="confusion-matrix"), [record.model_copy(update={"sessions": [session], "shape": shape})], {}
    )
    shown = drawn(drawings["t_strict"]).axes[0].images[0].get_array()
    assert np.array_equal(shown, 2 * expected) != is_old
    assert ("commonest confusions" in drawings["t_strict"][0].short_context) == is_old


def test_tsne_keeps_each_class_together_and_says_whose_features_it_shows(lab, cli, tmp_path, drawings):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "mine.toml").write_text('[[outputs]]\nname = "t"\nkind = "tsne"\n')
    more = ["--plugin", tmp_path / "mine.py", "--methods", "mine,silent", "--seeds", "0"]
    words = lab.experiment(tmp_path / "mine.toml", tmp_path / "results", *more)
    assert cli("sweep", *words)[0] == cli("report", *words, "--out", tmp_path / "out")[0] == 0
    plot, _, panels = drawings["t"]
    assert "For Silent they are the features of the backbone before any training." in plot.short_context
    model = ffscil.load_model(next(tmp_path.glob("results/mine_*")))
    expected = model.features(sorted(lab.data.glob("test/class5/*.png")))
    assert np.sort(panels["Mine"].by_label[5], 0) == pytest.approx(np.sort(expected, 0))

    figure = drawn(drawings["t"])
    assert_fits_a_paper(figure, "t")
    lines = figure.axes[0].lines
    assert [line.get_gid() for line in lines] == [f"class{at} ({'base' if at < 4 else 'novel'})" for at in range(8)]
    points = np.stack([line.get_xydata() for line in lines[:3]])  # red, green and blue
    nearest = np.linalg.norm(points[:, :, None] - points.mean(1), axis=-1).argmin(-1)
    assert (nearest == np.arange(3)[:, None]).all()


def test_tsne_says_why_a_row_is_left_out(fake, drawings, capsys):
    records = [as_reference(fake(plan("uopp"), [60, 50])), fake(plan("teen"), [60, 50])]
    build_report(request(kind="tsne"), records, {})
    err = capsys.readouterr().err
    assert "leaves out UOPP. Reference runs come without their models. Make a run of your own: ffscil run" in err
    assert "leaves out TEEN" in err and "has no checkpoint" in err and not drawings


def scored(record):
    tasks = [replace(task, rounds=3) for task in record.shape.tasks]
    scores = [RoundScore(task=0, round=0, accuracy=10), RoundScore(task=1, round=1, accuracy=30)]
    return record.model_copy(update={"shape": replace(record.shape, tasks=tasks), "round_scores": scores})


def test_the_accuracy_after_each_round_is_drawn_with_the_loss(fake, drawings):
    records = [scored(fake(plan("teen", **SCORED), [60, 50])), fake(plan("teen"), [60, 50], finished="9999")]
    build_report(replace(request(kind="loss"), overrides=SCORED), records, {})
    _, right = drawn(drawings["t"]).axes
    np.testing.assert_array_equal(right.lines[0].get_ydata(), [10, math.nan, 60, math.nan, 30, 50])
    assert "strict test accuracy" in drawings["t"][0].short_context
    assert rows_of(build_report(request(), records[:1], {}))["TEEN"]["Avg"] == "55.00"


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 17, 28])
def test_both_figures_fit_a_paper(fake, drawings, monkeypatch, count):
    methods = list(ffscil.registry.built_in_methods())[:count]
    points = {label: np.eye(2) for label in range(10)}
    monkeypatch.setattr(RunFiles, "features", lambda _, entry: ClassFeatures(entry.any_record, points, True))
    monkeypatch.setattr("ffscil.reporting.figures.tsne._in_plane", lambda _: list(points.values()))
    records = [scored(fake(plan(method, **SCORED), [50] * 10)) for method in methods]
    for record in records:
        tasks = [Task(0, 0, 5, 3), *(replace(task, index=at) for at, task in enumerate(record.shape.tasks[1:], 1))]
        record.shape = replace(record.shape, class_names=[f"class number {at}" for at in range(10)], tasks=tasks)
        record.exchanges = [record.exchanges[0].model_copy(update={"losses": {"total": 12.5}})]
    for kind in ("tsne", "loss"):
        build_report(replace(request(kind=kind), methods=methods), records, {})
        assert_fits_a_paper(drawn(drawings["t"]), kind)


def test_flops_rank_the_methods_and_a_record_without_them_has_dashes(fake):
    def counted(method, giga):
        base, few_shot = TaskFlops(client=giga * 10**9, server=10**8), TaskFlops(client=10**9, server=0)
        return fake(plan(method), [60, 50], flops=Flops(base=base, few_shot=few_shot, prediction=25 * 10**7))

    records = [counted("teen", 30), fake(plan("teen", 1), [60, 50]), counted("uopp", 90), fake(plan("fed3r"), [60, 50])]
    document = build_report(request(kind="costs"), records, {})
    cells = {name: [row[key] for key in row if "FLOPs" in key] for name, row in rows_of(document, "t.csv").items()}
    assert cells["TEEN"] == ["30.0", "1.0", "0.10", "0.00", "0.25"] and cells["Fed3R"] == ["-"] * 5
    table = next(item.files["t.md"].decode() for item in document.items)
    assert "**30.0**" in table and "**90.0**" not in table
    assert "The runs of Fed3R have no FLOPs." in notes_of(document)
