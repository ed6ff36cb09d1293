"""Avalanche's own strategies train on our task splits."""

import pytest
import torch

import ffscil
import toy

pytestmark = pytest.mark.filterwarnings("ignore")  # Avalanche warns about a solver that is not used here


def benchmark_of(lab, settings=(), **more):
    return ffscil.as_avalanche("demo", dataset="folder", data=lab.data, settings=toy.SETTINGS | dict(settings), **more)


def test_each_experience_has_the_images_of_our_own_run(lab):
    benchmark, scenario = (
        benchmark_of(lab, shots=2, seed=1),
        lab.untrained("fed-ncm", shots=2, seed=1).partition.scenario,
    )
    assert [sorted(one.classes_in_this_experience) for one in benchmark.train_stream] == [[0, 1, 2, 3], [4, 5], [6, 7]]
    assert [len(one.dataset) for one in benchmark.train_stream] == [32, 4, 4]
    assert [len(one.dataset) for one in benchmark.test_stream] == [20, 10, 10]
    image, label, task_label = benchmark.train_stream[1].dataset[0]
    pixels = scenario.train_images.read(scenario.train_rows[4].min(keepdims=True))[0]
    assert (label, task_label) == (4, 0)
    assert (image * 255).round().permute(1, 2, 0).tolist() == pixels.tolist()


def test_own_shots_that_overlap_come_once(lab):
    benchmark = benchmark_of(lab, {"federation.few_shot_images": "own"}, shots=5)
    assert len(benchmark.train_stream[1].dataset) == 2 * 8


def test_a_strategy_of_avalanche_learns_every_task(lab):
    from avalanche.evaluation.metrics import accuracy_metrics
    from avalanche.training import Cumulative
    from avalanche.training.plugins import EvaluationPlugin

    benchmark = benchmark_of(lab, transform=lambda image: 4 * image.mean((1, 2)) - 2)
    model = torch.nn.Linear(3, 8)
    strategy = Cumulative(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        criterion=torch.nn.CrossEntropyLoss(),
        train_mb_size=64,
        train_epochs=15,
        eval_mb_size=64,
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
    )
    for experience in benchmark.train_stream:
        strategy.train(experience, num_workers=0)
    results = strategy.eval(benchmark.test_stream, num_workers=0)
    assert [value for name, value in results.items() if name.startswith("Top1_Acc_Stream/eval")] == [1.0]
