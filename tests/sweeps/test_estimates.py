"""`sweep --dry-run`, the progress bar's time left, and the crop workload's counts. No test here times anything."""

import json
import subprocess
import sys
from collections import deque

import pytest

import toy
from ffscil import registry
from ffscil.federation.progress import TEST, Pace, Step, planned_steps
from ffscil.plan import plan_run
from ffscil.sweeps.estimate import Estimator, modelled_seconds
from ffscil.sweeps.hardware import recorded_hardware
from ffscil.sweeps.work import count_work

HOUR = 3600


def estimate(method, profile="paper", records=(), **settings):
    return Estimator(records, threads=2).seconds(plan_run(method, profile, None, {"precision": "bf16"} | settings))


@pytest.mark.parametrize("name", registry.built_in_methods())
@pytest.mark.parametrize("dataset", registry.datasets())
def test_every_method_has_an_estimate_that_grows_with_the_profile(name, dataset):
    plans = [plan_run(name, profile, dataset, {"device": "cpu"}) for profile in ("demo", "paper")]
    small, large = (Estimator([]).seconds(plan) for plan in plans)
    assert 0 < small < large


def test_estimates_tell_methods_and_devices_apart():
    assert estimate("fed-ncm", device="cuda") < 0.05 * HOUR < 0.5 * HOUR < estimate("fed-ncm", device="cpu") < 2 * HOUR
    assert estimate("fed-dualp", device="cpu") > 20 * estimate("fed-ncm", device="cpu")
    assert estimate("fed-dualp", device="cuda", query="uncropped") < estimate("fed-dualp", device="cuda")


def test_a_training_free_method_passes_each_image_once_in_a_sweep():
    plans = [plan_run("fed-ncm", "paper", None, {"seed": seed, "device": "cpu"}) for seed in (0, 1)]
    assert count_work(plans[0].method, "cifar100", plans[0].flat).frozen_passes == 60 * 500 + 40 * 5 + 10_000
    first, second = map(Estimator([]).seconds, plans)
    assert second < first / 100


def with_times(record, seconds, **made_by):
    changes = {"train_seconds": [seconds], "test_seconds": [0.0], "provenance": record.provenance | made_by}
    return record.model_copy(update=changes)


def test_records_count_only_on_their_own_kind_of_device(lab):
    record, plan = lab.trace("fed-dualp").record, lab.prepare("fed-dualp").plan
    here, there = with_times(record, 1000.0), with_times(record, 5.0, device="NVIDIA H100")
    assert Estimator([here, there], threads=1).seconds(plan) == pytest.approx(1000)
    assert Estimator([there], threads=1).seconds(plan) == Estimator([], threads=1).seconds(plan)


def test_a_record_from_a_warm_cache_does_not_speak_for_a_cold_one(lab):
    plan = plan_run("fed-ncm", "paper", None, {"device": "cpu", "precision": "fp32"})
    record = lab.trace("fed-ncm").record.model_copy(
        update={"profile": "paper", "dataset": "cifar100", "settings": plan.flat}
    )
    cold = sum(modelled_seconds(plan, plan.flat, recorded_hardware(record)))
    assert Estimator([with_times(record, 7.0)], threads=1).seconds(plan) == pytest.approx(cold)
    assert Estimator([with_times(record, cold / 2)], threads=1).seconds(plan) == pytest.approx(cold / 2)


def test_a_dry_run_names_its_device_without_torch(tmp_path):
    words = ["sweep", "table1", "--profile", "paper", "--set", "device=cuda", "--dry-run", "--results", str(tmp_path)]
    code = f"import sys; from ffscil.cli.main import main; main({words}); assert 'torch' not in sys.modules"
    assert (
        "on a CUDA GPU"
        in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize("name", ["fed-ncm", "fed-dualp"])
def test_the_bar_plans_the_steps_that_a_run_takes(lab, name):
    trace = lab.trace(name)
    steps = list(planned_steps(trace.method, trace.partition))
    taken = [(call.phase.task.index, call.phase.name) for call in trace.updates]
    assert [(step.task, step.kind[1]) for step in steps if step.kind[1] != TEST] == taken


def test_the_bar_counts_a_remembered_feature_once(lab):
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
