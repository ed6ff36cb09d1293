"""A run's progress bar. It counts images, so that the time left allows for long and short steps."""

import sys

from tqdm import tqdm

from ffscil.federation.checkpoint import Manifest
from ffscil.method import TRAIN, Method, Phase
from ffscil.protocol.partition import Partition, classes_per_client
from ffscil.protocol.shape import Task

TRAINING_COST = 4  # of one image, against one test image


class Progress:
    def __init__(
        self, title: str, method: Method, partition: Partition, manifest: Manifest, silent: bool = False
    ) -> None:
        self._partition = partition
        total = done = 0
        for task in method.shape.tasks:
            costs = [self._client_cost(phase) * self._clients(phase) for phase in method.phases(task)]
            costs.append(self._test_cost(task))
            total += sum(costs)
            if task.index <= manifest.task:
                done += sum(costs[: manifest.phase if task.index == manifest.task else None])
        self.bar = tqdm(
            total=total,
            disable=silent,
            initial=done,
            desc=title,
            file=sys.stderr,
            smoothing=0,
            miniters=1,
            mininterval=0.2 if sys.stderr.isatty() else 10,
            bar_format="{desc} {percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left{postfix}",
        )

    def describe(self, step: str) -> None:
        self.bar.set_postfix_str(step, refresh=sys.stderr.isatty())

    def served(self, phase: Phase) -> None:
        self.bar.update(self._client_cost(phase))

    def tested(self, task: Task) -> None:
        self.bar.update(self._test_cost(task))

    def _clients(self, phase: Phase) -> int:
        return len(self._partition.audience(phase.task, phase.round, phase.audience))

    def _client_cost(self, phase: Phase) -> int:
        task, settings = phase.task, self._partition.settings
        per_class = len(self._partition.scenario.train_rows[task.start])
        images = per_class * classes_per_client(settings.class_share, task.ways)
        if phase.name != TRAIN:
            return max(1, images // (settings.clients_per_round * task.rounds))  # most of their features are remembered
        return min(images, settings.client_images or images) * TRAINING_COST

    def _test_cost(self, task: Task) -> int:
        return sum(map(len, self._partition.scenario.test_rows[: task.stop]))
