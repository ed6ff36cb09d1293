"""A task split as a benchmark of Avalanche, on which that library's strategies train.

Avalanche takes seconds to import, so no run imports this module.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from avalanche.benchmarks import CLScenario, benchmark_from_datasets, with_classes_timeline
from avalanche.benchmarks.scenarios.task_aware import with_task_labels
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from torch import Tensor

from ffscil.images.dataset import ImageSource
from ffscil.protocol.scenario import Scenario
from ffscil.tasks import Task

Transform = Callable[[Tensor], Tensor] | None


@dataclass(frozen=True, eq=False)  # Avalanche keeps data sets in a set
class Examples(torch.utils.data.Dataset):
    """Labelled images that are read on demand."""

    images: ImageSource
    rows: np.ndarray
    labels: list[int]
    transform: Transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        image = torch.tensor(self.images.read(self.rows[[position]])[0]).permute(2, 0, 1) / 255
        return self.transform(image) if self.transform else image, self.labels[position]


def _experience(images: ImageSource, rows: Sequence[np.ndarray], task: Task, transform: Transform) -> AvalancheDataset:
    distinct = [np.unique(part) for part in rows[task.classes]]  # clients' own shots may overlap
    labels = np.repeat(np.arange(task.start, task.stop), [len(part) for part in distinct]).tolist()
    attributes = [
        DataAttribute(labels, "targets"),
        DataAttribute([0] * len(labels), "targets_task_labels", use_in_getitem=True),
    ]
    return AvalancheDataset([Examples(images, np.concatenate(distinct), labels, transform)], data_attributes=attributes)


def avalanche_benchmark(scenario: Scenario, transform: Transform = None) -> CLScenario:
    """Make one training experience and one test experience of each task."""
    tasks = scenario.shape.tasks
    benchmark = benchmark_from_datasets(
        train=[_experience(scenario.train_images, scenario.train_rows, task, transform) for task in tasks],
        test=[_experience(scenario.test_images, scenario.test_rows, task, transform) for task in tasks],
    )
    return with_classes_timeline(with_task_labels(benchmark))
