"""Splits, partitions, evaluation and metrics."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ffscil.errors import UserError
from ffscil.plan import plan_run
from ffscil.protocol import metrics
from ffscil.protocol.evaluation import Evaluator
from ffscil.protocol.partition import Partition, classes_per_client
from ffscil.protocol.scenario import build_scenario, class_stream
from ffscil.protocol.sizes import task_sizes
from ffscil.randomness import derive_seed
from ffscil.settings import EvaluationSettings
from numbered import numbered, quick


def partition(changes=(), method="fed-ncm", dataset=None):
    usual = {"split.base_classes": 12, "split.ways": 3, "federation.few_shot_images": "shared"}
    run = plan_run(method, "laptop", None, usual | dict(changes)).settings
    return Partition(build_scenario(dataset or numbered(), run), run.federation, run.seed)


def everything(dealt):
    """(task, round, client) to the rows held."""
    return {
        (task.index, index, client): dealt.holding(task, index, client, classes).rows.tolist()
        for task in dealt.scenario.shape.tasks
        for index in range(task.rounds)
        for client, classes in dealt.audience(task, index, "drawn").items()
    }


def test_task_sizes():
    assert task_sizes(100, 60, 5) == [60] + [5] * 8
    assert task_sizes(200, 100, 10) == [100] + [10] * 10
    assert task_sizes(20, 12, 3) == [12, 3, 3, 2]


@pytest.mark.parametrize(
    ("share", "classes", "count"), [(0.6, 60, 36), (0.6, 5, 3), (0.5, 5, 3), (0.01, 5, 1), (0.58, 25, 15)]
)
def test_the_class_share_rounds_half_up(share, classes, count):
    assert classes_per_client(share, classes) == count


def test_the_partition_under_shared_shots():
    dealt = partition()
    base, first, *_ = dealt.scenario.shape.tasks
    assert dealt.scenario.shape.class_names == [f"c{label}" for label in range(20)]
    rounds = [dealt.audience(base, index, "all") for index in range(2)]
    assert len(rounds[0]) == 20 and rounds[0] != rounds[1]
    assert [len(classes) for classes in dealt.audience(base, 0, "drawn").values()] == [7] * 6
    assert {tuple(dealt.holding(first, 0, client, [13]).rows) for client in range(20)} == {
        tuple(dealt.scenario.train_rows[13])
    }
    holding = dealt.holding(base, 0, 0, rounds[0][0])
    assert len(holding.rows) == 7 * 30 and len(holding.sample) == 96
    assert set(np.unique(holding.labels[holding.sample], return_counts=True)[1]) == {13, 14}


def test_shots_are_nested_and_follow_the_seed_but_subsets_do_not():
    five, one, other = (partition(changes).scenario for changes in ({}, {"shots": 1}, {"seed": 1}))
    assert all(one.train_rows[label].tolist() == five.train_rows[label][:1].tolist() for label in range(12, 20))
    assert five.train_rows[12].tolist() != other.train_rows[12].tolist()
    assert np.array_equal(five.train_rows[:12], other.train_rows[:12]) and np.array_equal(
        five.test_rows, other.test_rows
    )
    assert sorted(five.train_rows[0]) != list(range(30))


def test_tuning_sees_no_test_image_and_no_novel_class():
    dataset = numbered()
    scenario = partition({"tuning": {"enabled": True, "base_classes": 6, "ways": 2}}, dataset=dataset).scenario
    assert scenario.test_images is dataset.train.images
    train, held_out = (np.concatenate(rows) for rows in (scenario.train_rows, scenario.test_rows))
    assert not set(train) & set(held_out)
    assert set(dataset.train.labels[np.concatenate([train, held_out])]) == set(range(10))


partitions = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**40),
        "split.shuffle_classes": st.booleans(),
        "federation.base_rounds": st.just(3),
        "federation.classes": st.sampled_from(["redrawn", "fixed"]),
        "federation.few_shot_images": st.sampled_from(["shared", "own"]),
        "federation.base_images": st.sampled_from(["shared", "even", "dirichlet"]),
        "federation.alpha": st.sampled_from([0.001, 0.1, 10.0]),
        "federation.class_share_max": st.sampled_from([0.0, 1.0]),
        "federation.dropout": st.sampled_from([0.0, 0.5]),
    }
)


@quick
@given(partitions)
def test_every_partition_is_seeded_the_same_for_all_methods_and_disjoint_where_promised(changes):
    dataset, dealt = numbered(), partition(changes)
    held, scenario = everything(dealt), dealt.scenario
    assert held == everything(partition(changes, "lga"))
    assert held != everything(partition(changes | {"seed": changes["seed"] + 1}))
    assert sorted(scenario.shape.class_names) == sorted(dataset.class_names)
    for task in scenario.shape.tasks:
        own = {key[1:]: set(rows) for key, rows in held.items() if key[0] == task.index}
        for rows in own.values():
            assert rows and {dataset.class_names[label] for label in dataset.train.labels[list(rows)]} <= set(
                scenario.shape.class_names[task.classes]
            )
        for ((_, client), rows), ((_, other), others) in itertools.combinations(own.items(), 2):
            if client != other and not task.shared_images:
                assert not rows & others
            if client == other and changes["federation.classes"] == "fixed":
                assert rows == others


def test_the_partition_options_do_what_they_say():
    base, first = partition().scenario.shape.tasks[:2]
    even = partition({"federation.base_images": "even"})
    assert sorted(len(even.holding(base, 0, client, [0]).rows) for client in range(20)) == [1] * 10 + [2] * 10
    skewed = partition({"federation.base_images": "dirichlet", "federation.alpha": 0.001})
    assert max(len(skewed._rows(client, 0)) for client in range(20)) == 30
    own, fewer = (partition({"federation.few_shot_images": "own", "shots": shots}) for shots in (5, 1))
    assert all(len(rows := own._rows(client, 12)) == 5 and rows[0] == fewer._rows(client, 12) for client in range(20))
    ranged = partition({"federation.class_share": 0.2, "federation.class_share_max": 1.0})
    sizes = [[len(classes) for classes in ranged.audience(base, index, "all").values()] for index in range(2)]
    assert sizes[0] == sizes[1] and len(set(sizes[0])) > 4
    dropping = partition({"federation.dropout": 0.5})
    assert np.mean([len(dropping.drawn(first, index)) for index in range(200)]) == pytest.approx(3, abs=0.3)
    assert set(dropping.drawn(first, 0)) <= set(partition().drawn(first, 0))


def test_a_sparse_partition_ends_or_says_why():
    many = {"federation.clients": 500, "federation.base_images": "dirichlet", "federation.alpha": 0.1}
    sparse = partition(many)
    sparse.check()
    assert all(everything(sparse).values())
    with pytest.raises(UserError, match="no drawn client has an image"):
        partition(many | {"federation.dropout": 0.999999}).check()
    overlapping = partition(many | {"federation.few_shot_images": "own"})
    first = overlapping.scenario.shape.tasks[1]
    assert overlapping.has_overlapping_shots
    assert {len(set(overlapping.holding(first, 0, client, [13]).rows)) for client in range(500)} == {5}


def test_random_streams_differ_in_every_part():
    assert (
        len({derive_seed(*key) for key in itertools.product((0, 1), "ab", (-1, 0, 1), (-1, 0, 1), (-1, 0, 1))}) == 108
    )


@pytest.mark.filterwarnings("ignore")  # Avalanche warns about a solver that is not used here
def test_the_class_stream_is_avalanches():
    from avalanche.benchmarks.scenarios.supervised import class_incremental_benchmark
    from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute

    order, sizes, labels = [3, 0, 6, 4, 1, 2, 5], [3, 2, 1], list(range(7))
    rows = torch.utils.data.TensorDataset(torch.tensor(labels), torch.tensor(labels))
    dataset = AvalancheDataset([rows], data_attributes=[DataAttribute(labels, "targets")])
    theirs = class_incremental_benchmark({"train": dataset}, class_order=order, num_classes_per_exp=[*sizes, 1])
    tasks = [sorted(map(int, task.classes_in_this_experience), key=order.index) for task in theirs.train_stream]
    assert class_stream(order, sizes) == tasks[:3] == [[3, 0, 6], [4, 1], [2]]


def test_what_each_protocol_shows_the_method_and_counts():
    scenario, strict_batches, released_batches = partition().scenario, [], []

    def scores(images):  # class 0 first, then the true class
        return torch.nn.functional.one_hot(images[:, 0, 0, 0].long(), 18).float().index_fill(1, torch.tensor([0]), 2)

    def predict(state, images, latest):
        strict_batches.append(images[:, 0, 0, 0].tolist())
        return scores(images)

    def predict_released(state, images, latest, batch_size, true_task):
        released_batches.append((true_task, images[:, 0, 0, 0].tolist()))
        return -scores(images)

    method = SimpleNamespace(
        predict=predict, predict_released=predict_released, route=lambda _, images, *rest: torch.zeros(len(images))
    )
    session = Evaluator(method, scenario, EvaluationSettings(), 0, torch.device("cpu"), never_held=[13]).session(
        {}, scenario.shape.tasks[2]
    )
    assert session.total == [20] * 18
    assert session.protocols["strict"].correct == [20] + [0] * 17
    assert session.protocols["task-given"].correct == [20] + [0] * 11 + [20, 0, 20, 20, 20, 20]
    assert session.protocols["released"].correct == [0] * 18
    assert session.protocols["strict"].routed == 240
    assert all(min(batch) < 12 <= max(batch) for batch in strict_batches)
    assert [len(batch) for _, batch in released_batches] == [128, 112, 60, 60]
    assert all(
        task.start <= min(batch) and max(batch) < task.stop and batch != sorted(batch)
        for task, batch in released_batches
    )


def test_metrics_by_hand():
    assert metrics.session_metrics([9, 3, 1], [10, 5, 5], 2) == {
        "accuracy": 65,
        "base": 80,
        "novel": 20,
        "harmonic": 32,
    }
    assert metrics.session_metrics([1], [2], 1) == {"accuracy": 50, "base": 50, "novel": None, "harmonic": None}
    assert metrics.harmonic(0, 0) == 0
    assert metrics.task_accuracies([9, 3, 1], [10, 5, 5], [2, 3, 4]) == [80, 20]
    assert metrics.forgetting([[80], [90, 50], [60, 70, 10]]) == 15
