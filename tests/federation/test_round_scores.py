"""The test accuracy after each round, which changes no result."""

import pytest

import toy
from ffscil.methods.fed_ncm import FedNCM
from ffscil.runs.record import read_record
from ffscil.runs.results import records_like
from ffscil.sweeps.covered import Coverage
from reports import as_reference

SCORED = {"evaluation.every_round": True}


def scores_of(directory):
    return {(one.task, one.round): one.accuracy for one in read_record(directory).round_scores}


@pytest.mark.parametrize("method", ["fed-dualp", "target", "fed3r"])
def test_scoring_each_round_changes_no_result_and_no_row(lab, method):
    plain, run = lab.trace(method), lab.prepare(method, **SCORED)
    assert toy.outcome(run.execute()) == toy.outcome(plain.directory)
    assert list(scores_of(run.directory)) == [(0, 0), (0, 1), (1, 0), (2, 0)] and not plain.record.round_scores
    scored = read_record(run.directory)
    assert scored.variant == plain.record.variant and records_like(lab.prepare(method).plan, [scored]) == [scored]


def test_a_rounds_score_is_that_of_a_task_that_ends_there(lab):
    few = {"federation.class_share": 0.25, "federation.clients_per_round": 1}
    scores = scores_of(lab.prepare("fed3r", **few, **SCORED).execute())
    for rounds in (1, 2):
        shorter = read_record(lab.prepare("fed3r", **few, **{"federation.base_rounds": rounds}).execute())
        assert scores[0, rounds - 1] == shorter.row("strict")[0] < 100


def test_a_finished_run_and_its_base_task_do_not_stand_in_for_a_scored_one(lab, tmp_path):
    lab.prepare("fed-ncm", tmp_path).execute()
    assert len(scores_of(lab.prepare("fed-ncm", tmp_path, **SCORED).execute())) == 4
    assert lab.prepare("fed-ncm-lora", **SCORED).adaptation_dir is None


def test_a_resumed_run_has_each_score_once(lab, monkeypatch):
    expected, run = read_record(lab.prepare("fed-ncm", **SCORED).execute()), lab.prepare("fed-ncm", **SCORED)
    assert toy.finish_despite_kills(run, monkeypatch)
    assert read_record(run.directory).round_scores == expected.round_scores


class Late(FedNCM):
    def aggregate(self, state, messages, phase):
        return state | super().aggregate(state, messages, phase) | {f"round{phase.round}": state["counts"]}

    def end_task(self, state, task):
        return state | {"ready": state["round1"]}


def test_a_round_after_which_a_method_cannot_answer_has_no_score(lab):
    run = lab.prepare("fed-ncm", **SCORED)
    assert list(scores_of(type(run)(**vars(run) | {"method_class": Late}).execute())) == [(0, 1), (1, 0), (2, 0)]


def test_a_reference_run_without_scores_does_not_stand_in_for_one_with_them(lab):
    plans = [lab.prepare("fed-ncm", **changes).plan for changes in ({}, SCORED)]
    reference = as_reference(lab.trace("fed-ncm").record)
    assert Coverage(plans, [], [reference], str(lab.data), True).stand_ins() == [reference, None]


def test_real_sites_refuse_to_score_every_round(cli, tmp_path):
    words = ["--method", "fed-ncm", "--profile", "demo", "--sites", "north", "--results", tmp_path]
    code, _, error = cli("serve", *words, "--set", "evaluation.every_round=true")
    assert code == 2 and "only after each task" in error
