"""Which clients are drawn in a round, and what they hold. Each answer follows from the seed, so nothing is stored."""

from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal

import numpy as np

from ffscil.protocol.scenario import Scenario
from ffscil.protocol.shape import Task
from ffscil.randomness import stream
from ffscil.settings import FederationSettings


@dataclass(frozen=True)
class Holding:
    rows: np.ndarray
    labels: np.ndarray
    sample: np.ndarray  # positions of the images to train on in this round


def classes_per_client(share: float, classes: int) -> int:
    # In decimal, since 0.58 * 25 is just under 14.5 in binary.
    return max(1, int((Decimal(str(share)) * classes).to_integral_value(ROUND_HALF_UP)))


@dataclass(frozen=True)
class Partition:
    scenario: Scenario
    settings: FederationSettings
    seed: int

    def drawn(self, task: Task, round_index: int) -> list[int]:
        random = stream(self.seed, "clients", task.index, round_index)
        return sorted(random.choice(self.settings.clients, self.settings.clients_per_round, replace=False).tolist())

    def classes(self, task: Task, round_index: int, client: int) -> list[int]:
        random = stream(self.seed, "classes", task.index, round_index, client)
        count = classes_per_client(self.settings.class_share, task.ways)
        return sorted((task.start + random.permutation(task.ways)[:count]).tolist())

    def audience(self, task: Task, round_index: int, audience: str) -> dict[int, list[int]]:
        """The clients of an exchange, in order, each with the classes that it holds."""
        held: dict[int, set[int]] = {}
        for index in range(round_index + 1) if audience == "participants" else [round_index]:
            for client in range(self.settings.clients) if audience == "all" else self.drawn(task, index):
                held.setdefault(client, set()).update(self.classes(task, index, client))
        return {client: sorted(classes) for client, classes in sorted(held.items())}

    def never_held(self, task: Task) -> list[int]:
        held = set().union(*self.audience(task, task.rounds - 1, "participants").values())
        return [label for label in range(task.start, task.stop) if label not in held]

    def holding(self, task: Task, round_index: int, client: int, classes: list[int]) -> Holding:
        parts = [self.scenario.train_rows[label] for label in classes]
        labels = np.repeat(classes, [len(part) for part in parts])
        random = stream(self.seed, "sample", task.index, round_index, client)
        # Sorting by a random rank within each class takes the classes in turn, so a cap spreads evenly over them.
        turn = np.concatenate([random.permutation(len(part)) for part in parts]) + random.random(len(labels))
        sample = np.sort(np.argsort(turn)[: self.settings.client_images or None])
        return Holding(np.concatenate(parts), labels, sample)
