"""The FCIL papers' table, ceilings, and the checks of sanity on many-shot runs."""

import csv
import io
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

import toy
from ffscil import registry
from ffscil.plan import plan_run
from ffscil.protocol import metrics
from ffscil.protocol.history import Score
from ffscil.reporting.audit import build_audit
from ffscil.reporting.render import formats
from ffscil.reporting.render.document import Document
from ffscil.reporting.report import build_report
from ffscil.reporting.sources.collect import collect
from ffscil.reporting.sources.entry import Entry
from ffscil.reporting.statistics.ranking import lacks_many_shot_search, rankings
from ffscil.reporting.tables.fcil import counterpart, published_finals
from ffscil.sweeps.experiment import Experiment, Request, load_experiment
from ffscil.sweeps.tuned import Tuned
from reports import checks_of, notes_of, plan, request

MANY_SHOT = ("fcil", "fcil-target", "fcil-quantity")


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(Document, "add_plot", lambda *_: None)


def built_in(name, **more):
    return Request(name, load_experiment(name), "laptop", **more)


def with_matrix(record, matrix):
    """matrix[session][task] is an accuracy."""
    sessions = []
    for session, row in zip(record.sessions, matrix, strict=True):
        score = Score(correct=[100 * figure for figure in row], routed=None, novel_loss=None)
        sessions.append(session.model_copy(update={"protocols": dict.fromkeys(metrics.PROTOCOLS, score)}))
    return record.model_copy(update={"sessions": sessions})


def test_the_table_by_hand_with_the_published_figure_in_its_own_cell(fake):
    asked = built_in("fcil", methods=["pilora", "fed-ncm"])
    run = next(one for one in asked.plans() if one.method.name == "pilora" and one.settings.federation.alpha == 0.1)
    record = with_matrix(fake(run, [0, 0, 0]), [[80], [90, 50], [60, 40, 20]])
    document = build_report(asked, [record], {})
    rows = csv.DictReader(io.StringIO(document.items[0].files["fcil_strict.csv"].decode()))
    own = [row for row in rows if row["Method"] == "PILoRA"]
    traffic = sum(exchange.bytes_up + exchange.bytes_down for exchange in record.exchanges) / 1e6
    # Sessions score 80, 70 and 40. The first task falls from 90 to 60, and the second from 50 to 40.
    assert list(own[1].values())[1:7] == ["40.00", "63.33", "20.00", f"{traffic:.2f}", "63.70", "MultiFCL"]
    assert [row["Published Final"] for row in own] == ["69.60", "63.70", "63.00"] and own[0]["Measured Final"] == "-"
    assert all(word in notes_of(document) for word in ("Final is", "Incremental is", "Forgetting is", "not comparable"))
    assert "many-shot" in own[0]["Setting"]


def fcil_blocks(fake, asked, finals):
    """Give, by the heading of each block at beta 0.5, its rows' names with their marks and whether Final is bold."""
    runs = [one for one in asked.plans() if one.settings.federation.alpha == 0.5]
    records = [fake(one, [finals[one.method.name]] * 2) for one in runs if one.method.name in finals]
    table = next(item.content for item in build_report(asked, records, {}).items if item.content.name == "fcil_strict")
    return {
        block.heading: {row[0]: ("u" in row[0].marks, row[1].best) for row in block.rows if row[1].values}
        for block in table.blocks
        if "Beta 0.5" in block.heading
    }


FINALS = {"joint": 95, "ccvr": 90, "hgp": 85, "pilora": 80, "fed-calib": 70}


def test_a_trained_method_without_a_search_on_many_shot_tasks_is_not_ranked(fake):
    assert fcil_blocks(fake, built_in("fcil", methods=list(FINALS)), FINALS) == {
        "Beta 0.5": {"PILoRA": (False, True), "Joint [ceiling]": (False, False), "Fed-Calib": (False, False)},
        "Beta 0.5, not ranked": {"CCVR": (True, False), "HGP": (True, False)},
    }


def test_the_table_of_sessions_ranks_the_same_methods(fake):
    asked = built_in("fcil", methods=list(FINALS))
    records = [fake(one, [FINALS[one.method.name]] * 2) for one in asked.plans() if one.method.name in FINALS]
    table = next(
        item.content for item in build_report(asked, records, {}).items if item.content.name == "sessions_strict"
    )
    assert {row[0] for row in table.rows if row[1].best} == {"PILoRA"}


def test_a_preset_for_many_shot_tasks_brings_a_method_into_the_ranking(fake, monkeypatch):
    entry = registry.built_in_methods()["ccvr"]
    presets = entry.info.presets | {"laptop/many-shot": {"base_rate": 0.5}}
    monkeypatch.setitem(registry.built_in_methods(), "ccvr", replace(entry, info=replace(entry.info, presets=presets)))
    assert fcil_blocks(fake, built_in("fcil", methods=list(FINALS)), FINALS)["Beta 0.5"]["CCVR"] == (False, True)


@pytest.mark.parametrize(
    ("profile", "dataset", "tuned_under", "lacks"),
    [
        ("laptop", "cifar100", None, True),
        ("desk", "cub200", None, True),
        ("laptop", "cifar100", {"shots": "all"}, False),
        ("laptop", "cifar100", {}, True),  # it was tuned for few-shot tasks
        ("paper", "cifar100", None, False),  # no method was searched there
        ("laptop", "folder", None, False),
    ],
)
def test_where_a_method_lacks_a_search_on_many_shot_tasks(profile, dataset, tuned_under, lacks):
    tuned = None if tuned_under is None else Tuned.model_construct(harness_settings=tuned_under)
    many, few = (Entry(plan_run("hgp", profile, dataset, {"shots": n}), None, {}, [], tuned=tuned) for n in ("all", 5))
    assert lacks_many_shot_search(many) == lacks and not lacks_many_shot_search(few)


def test_forgetting_against_avalanche():
    from avalanche.evaluation.metrics import Forgetting

    def theirs(matrix, first):
        metric = Forgetting()
        for task in range(len(matrix) - 1):
            metric.update(task, first([row[task] for row in matrix[task:]]), initial=True)
            metric.update(task, matrix[-1][task])
        return fmean(metric.result().values())

    for seed in range(20):
        square = np.random.default_rng(seed).uniform(0, 100, (2 + seed % 9,) * 2)
        falling, any_way = (
            [row[: at + 1].tolist() for at, row in enumerate(m)] for m in (-np.sort(-square, 0), square)
        )
        # Avalanche starts from a task's first accuracy, which is its best one unless it later gains.
        assert metrics.forgetting(falling) == pytest.approx(theirs(falling, lambda row: row[0]))
        assert metrics.forgetting(any_way) == pytest.approx(theirs(any_way, max))


def test_every_published_figure_of_a_method_here_can_be_shown():
    known = [row for row in published_finals() if row.method in registry.built_in_methods()]
    methods = list({row.method for row in known})
    requests = [built_in(name, methods=methods) for name in MANY_SHOT]
    requests.append(built_in("fcil-target", methods=methods, overrides={"split.tasks": 10}))
    assert {counterpart(one) for asked in requests for one in asked.plans()} - {None} == set(known)
    target = built_in("fcil-target", methods=["target"]).plans()
    assert [counterpart(one).accuracy for one in target] == [36.31, 34.89, 33.33]


@pytest.mark.parametrize(
    "more",
    [
        {"dataset": "cub200"},
        *({"overrides": {key: 5}} for key in ("shots", "split.tasks", "split.few_shot_tasks")),
        {"overrides": {"federation.clients": 20}},
        {"overrides": {"federation.class_share": 0.6}},
        {"overrides": {"federation.few_shot_images": "shared"}},
    ],
)
def test_no_published_figure_stands_beside_another_setting(more):
    assert [counterpart(one) for one in built_in("fcil", methods=["pilora"], **more).plans()] == [None] * 3


def test_the_rivals_join_their_experiments_and_no_other():
    rivals = {name for name, entry in registry.built_in_methods().items() if entry.info.on_request}
    assert not rivals & {one.method.name for one in built_in("table1").plans()}
    assert len({tuple(load_experiment(name).methods) for name in MANY_SHOT}) == 1
    shared = {"methods": ["uopp", "fed-calib-lora"], "overrides": {"federation.few_shot_images": "shared"}}
    assert built_in("rivals", methods=shared["methods"]).plans() == built_in("table1", **shared).plans()


def test_targets_layout_from_sweep_to_report(cli, tmp_path):
    words = [
        "fcil-target",
        "--profile",
        "demo",
        "--methods",
        "fed-ncm",
        "--results",
        tmp_path,
        *toy.flags(toy.NETWORKS),
    ]
    assert cli("sweep", *words)[0] == 0
    code, out, _ = cli("report", *words, "--out", tmp_path / "out")
    rows = list(csv.DictReader((tmp_path / "out/fcil_strict.csv").read_text().splitlines()))
    assert code == 0 and "digits, many-shot" in out and [row["Block"] for row in rows] == ["IID", "Beta 1", "Beta 0.5"]
    assert len({row["Final"] for row in rows}) == 1  # class means do not depend on who holds the images


@pytest.fixture
def ceiling(monkeypatch):
    entry = registry.built_in_methods()["teen"]
    monkeypatch.setitem(registry.built_in_methods(), "teen", replace(entry, info=replace(entry.info, ceiling=True)))


@pytest.fixture
def three_runs(fake, ceiling):
    return [fake(plan(name), [figure] * 2) for name, figure in (("teen", 90), ("uopp", 70), ("fed-ncm", 60))]


def line_of(table, name):
    return next(line for line in formats.as_markdown(table).splitlines() if line.startswith(f"| {name}"))


@pytest.mark.parametrize("kind", ["sessions", "summary", "fcil", "published", "costs", "server-memory", "audit"])
def test_a_ceiling_is_marked_and_never_bold(three_runs, kind):
    document = build_audit(three_runs) if kind == "audit" else build_report(request(kind=kind), three_runs, {})
    table = document.items[0].content
    assert "ceiling" in line_of(table, "TEEN") and "**" not in line_of(table, "TEEN") and "**" in line_of(table, "UOPP")
    assert "TEEN breaks the protocol" in notes_of(document)
    if kind == "audit":
        assert {row[0]: row[7].text for row in table.rows} == {"TEEN [ceiling]": "-", "UOPP": "1", "Fed-NCM": "2"}


@pytest.mark.parametrize("output", [{"kind": "ablation"}, {"kind": "sessions", "compare": True}])
def test_a_ceiling_that_is_named_by_its_variant_is_never_bold(three_runs, output):
    variants = [{"name": name, "methods": [name]} for name in ("teen", "uopp", "fed-ncm")]
    experiment = Experiment.model_validate({"variants": variants, "outputs": [{"name": "t"} | output]})
    table = build_report(Request("mine.toml", experiment, "laptop"), three_runs, {}).items[0].content
    assert "ceiling" in line_of(table, "teen") and "**" not in line_of(table, "teen") and "**" in line_of(table, "uopp")


def test_a_ceiling_is_never_recommended(three_runs):
    (ranking,) = rankings(collect(request(), three_runs, {})[0]).values()
    assert [one.name for one in ranking] == ["UOPP", "Fed-NCM"]
    assert rankings(collect(request(), three_runs[:1], {})[0]) == {}


def test_a_floor_that_forgets_is_not_marked_but_one_that_starts_low_is(fake):
    asked = replace(request(), methods=["fed-avg", "fed-lwf", "uopp"])
    rows = {"fed-avg": [70, 2], "fed-lwf": [20, 1], "uopp": [70, 2], "fed-ncm": [70, 70]}
    document = build_report(asked, [fake(plan(name), row) for name, row in rows.items()], {})
    assert checks_of(document) == {"UOPP": "low Avg", "Fed-LwF": "low start"}
    assert "meant to forget" in notes_of(document) and "Fed-Avg 36.0 against 52.5" in notes_of(document)


@pytest.mark.parametrize(("shots", "marks"), [("all", {"UOPP": "low new", "Fed-LwF": "low new"}), (5, {})])
def test_many_shot_rows_may_forget_but_must_learn(fake, shots, marks):
    forgets, never_learns = [[80], [0, 80], [0, 0, 80]], [[80], [80, 0], [80, 0, 10]]
    matrices = {"fed-avg": forgets, "pilora": forgets, "fed-lwf": never_learns, "uopp": never_learns}
    records = [with_matrix(fake(plan(name, shots=shots), [0] * 3), matrix) for name, matrix in matrices.items()]
    asked = replace(request(), methods=list(matrices), overrides={"shots": shots})
    assert checks_of(build_report(asked, records, {})) == marks
