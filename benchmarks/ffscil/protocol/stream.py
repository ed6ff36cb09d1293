"""The class stream, from Avalanche. No other module imports it."""

import warnings
from collections.abc import Sequence

import torch


def class_stream(order: Sequence[int], task_sizes: Sequence[int]) -> list[list[int]]:
    """The classes of each task. Classes beyond the last task are left out."""
    with warnings.catch_warnings(action="ignore"):  # its import warns about a solver that is not used here
        from avalanche.benchmarks.scenarios.supervised import class_incremental_benchmark
        from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute

        # Avalanche needs only the labels, so each class is one row. A fixed order keeps it from reseeding torch.
        labels = list(range(len(order)))
        rows = torch.utils.data.TensorDataset(torch.tensor(labels), torch.tensor(labels))
        dataset = AvalancheDataset([rows], data_attributes=[DataAttribute(labels, "targets")])
        left_out = len(order) - sum(task_sizes)
        sizes = [*task_sizes, left_out] if left_out else list(task_sizes)
        benchmark = class_incremental_benchmark({"train": dataset}, class_order=list(order), num_classes_per_exp=sizes)
        tasks = [sorted(map(int, task.classes_in_this_experience), key=order.index) for task in benchmark.train_stream]
    return tasks[: len(task_sizes)]
