"""`sweep --dry-run`, the progress bar's time left, and the crop workload's counts. No test here times anything."""

import json
import subprocess
import sys
from collections import deque
from dataclasses import replace

import pytest

import toy
from ffscil.federation.progress import TEST, Pace, Step, planned_steps
from ffscil.runs.record import ReferenceRecord
from ffscil.sweeps.estimate import like_runs, total_in_words, typical_seconds


def timed(record, seconds, **made_by):
    changes = {"train_seconds": [seconds - 1], "test_seconds": [1.0], "provenance": record.provenance | made_by}
    return record.model_copy(update=changes)


def test_an_estimate_is_the_median_of_like_runs_on_the_same_kind_of_device(lab):
    record, plan = lab.trace("fed-dualp").record, lab.prepare("fed-dualp", seed=5).plan
    records = [*(timed(record, seconds) for seconds in (70, 80, 1000)), timed(record, 5, device="NVIDIA H100")]
    assert typical_seconds(like_runs(plan, records, "cpu")) == 80
    assert typical_seconds(like_runs(plan, records, "cuda")) == 5
    assert like_runs(plan, records, "mps") == []


def test_the_reference_counts_until_the_user_has_a_like_run(lab):
    record, plan = lab.trace("fed-dualp").record, lab.prepare("fed-dualp").plan
    reference = ReferenceRecord(**dict(timed(record, 500)))
    assert typical_seconds(like_runs(plan, [reference], "cpu")) == 500
    assert typical_seconds(like_runs(plan, [reference, timed(record, 70)], "cpu")) == 70


@pytest.mark.parametrize(
    ("change", "is_alike"),
    [
        ({"base_rate": 0.123}, True),
        ({"base_epochs": 9}, False),
        ({"federation.rounds": 9}, False),
        ({"shots": 1}, False),
    ],
)
def test_only_a_run_of_the_same_work_gives_an_estimate(lab, change, is_alike):
    assert bool(like_runs(lab.prepare("fed-dualp", **change).plan, [lab.trace("fed-dualp").record], "cpu")) == is_alike


def test_other_data_and_another_edit_of_a_plugin_give_no_estimate(lab):
    record, plan = lab.trace("fed-dualp").record, lab.prepare("fed-dualp").plan
    assert like_runs(plan, [record], "cpu", record.data_fingerprint) == [record]
    assert like_runs(plan, [record], "cpu", "other images") == []
    assert like_runs(replace(plan, method=replace(plan.method, source_hash="edited")), [record], "cpu") == []


def test_the_total_adds_the_known_times_and_counts_the_unknown(lab):
    known = [timed(lab.trace("fed-dualp").record, 120, processor="a Xeon")]
    assert total_in_words([known, known, []]) == (
        "an estimated 4 min in turn, as measured with cpu on a Xeon, and an unknown time for 1 of them"
    )


def test_a_plugin_has_no_estimate_until_a_seed_has_run(lab, cli, tmp_path):
    words = ["sweep", *lab.experiment("table1", tmp_path, "--plugin", toy.PLUGINS, "--methods", "=1+1")]
    assert cli(*words, "--seeds", "1", "--dry-run")[1].startswith("to do, unknown")
    assert cli(*words, "--seeds", "0")[0] == 0
    (path,) = tmp_path.glob("*/record.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"train_seconds": [60.0], "test_seconds": [10.0]}))
    assert cli(*words, "--seeds", "1", "--dry-run")[1].startswith("to do, 70 s")


def test_a_dry_run_needs_no_torch(tmp_path):
    words = ["sweep", "table1", "--profile", "paper", "--set", "device=mps", "--dry-run", "--results", str(tmp_path)]
    code = f"import sys; from ffscil.cli.main import main; main({words}); assert 'torch' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert "to do, in an unknown time" in printed


@pytest.mark.parametrize("name", ["fed-ncm", "fed-dualp"])
def test_the_bar_plans_the_steps_that_a_run_takes(lab, name):
    trace = lab.trace(name)
    steps = list(planned_steps(trace.method, trace.partition))
    taken = [(call.phase.task.index, call.phase.name) for call in trace.updates]
    assert [(step.task, step.kind[1]) for step in steps if step.kind[1] != TEST] == taken


def test_the_bar_counts_a_cached_feature_once(lab):
    trace = lab.untrained("fed-ncm", **{"federation.class_share": 1.0})
    steps = [step.passes for step in planned_steps(trace.method, trace.partition) if step.task == 0]
    assert steps == [4 * 8, 1, 1, 1, 1, 1, 4 * 5]


def test_each_kind_of_step_has_its_own_pace():
    big, small = Step(0, 0, (True, "train"), 1000), Step(1, 0, (False, "train"), 10)
    pace = Pace(deque([big, big, small, small, small]))
    assert pace.seconds_left() is None
    pace.note(big, 100)
    assert pace.seconds_left() == pytest.approx(100 + 3)
    pace.note(big, 100), pace.note(small, 20)
    assert pace.seconds_left() == pytest.approx(40)


def test_one_slow_step_of_many_does_not_set_the_pace():
    big, small = Step(0, 0, (True, "statistics"), 1000), Step(1, 0, (False, "statistics"), 1)
    pace = Pace(deque([big, *[small] * 1000]))
    pace.note(big, 100), pace.note(small, 5)
    assert pace.seconds_left() < 250


@pytest.mark.parametrize(("query", "saves"), [("uncropped", True), ("view", False)])
def test_the_crop_workload_saves_the_query_passes(cli, query, saves):
    small = toy.NETWORKS | {"query": query, "federation.base_rounds": 3, "split.test_images": 1, "method.key_steps": 0}
    code, out, _ = cli("bench", "--workload", "crop", "--json", *toy.flags(small))
    (result,) = json.loads(out)
    trained = 3 * 6 * 24
    assert code == 0 and result["times_each_image_is_seen"] == trained / 40 and result["plain_passes"] == 2 * trained
    assert result["tuned_passes"] < 1.25 * trained if saves else result["tuned_passes"] == 2 * trained


def test_the_crop_workload_needs_a_query(cli):
    assert cli("bench", "--workload", "crop", "--methods", "fed-ncm")[0] == 2
