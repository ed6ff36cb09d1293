"""Which clients are drawn in a round, and what they hold. Each answer follows from the seed, so nothing is stored."""

from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal

import numpy as np

from ffscil.errors import UserError
from ffscil.protocol.scenario import Scenario
from ffscil.randomness import NOBODY, stream
from ffscil.settings import FederationSettings
from ffscil.tasks import Task


@dataclass(frozen=True)
class Holding:
    """The training images that one client has in one round."""

    rows: np.ndarray
    labels: np.ndarray
    sample: np.ndarray  # positions of the images to train on in this round
    repeated: np.ndarray  # those of the rows that another client held earlier in the task


def classes_per_client(share: float, classes: int) -> int:
    # In decimal, since 0.58 * 25 is just under 14.5 in binary.
    return max(1, int((Decimal(str(share)) * classes).to_integral_value(ROUND_HALF_UP)))


class Partition:
    """The classes and images of each client, and the clients of each round."""

    def __init__(self, scenario: Scenario, settings: FederationSettings, seed: int) -> None:
        self.scenario = scenario
        self.settings = settings
        self.seed = seed
        self.clients = settings.clients if scenario.sites is None else int(scenario.sites.max()) + 1
        takes_all = scenario.sites is not None and settings.named_sites == "all"
        self.clients_per_round = self.clients if takes_all else min(settings.clients_per_round, self.clients)
        # For each class whose images are partitioned, the one client that has each image.
        self._owners = {
            label: owners
            for task in scenario.shape.tasks
            if not task.shared_images
            for label, owners in self._deal(task).items()
        }
        # For each class whose shots overlap, the first client to hold each image.
        self._first_holders = {
            label: self._first_holder_by_row(task, label)
            for task in scenario.shape.tasks
            for label, rows in enumerate(scenario.train_rows[task.classes], task.start)
            if scenario.sites is None and len(np.unique(rows)) < len(rows)
        }

    @property
    def has_overlapping_shots(self) -> bool:
        return bool(self._first_holders)

    def _first_holder_by_row(self, task: Task, label: int) -> dict[int, int]:
        """Give each image to the first drawn client that holds it, or else to the first of the others."""
        drawn = [
            client
            for index in range(task.rounds)
            for client in self.drawn(task, index)
            if label in self._classes(task, index, client)
        ]
        first: dict[int, int] = {}
        for client in [*drawn, *range(self.clients)]:
            for row in self._rows(client, label).tolist():
                first.setdefault(row, client)
        return first

    def _rule(self, task: Task) -> str:
        """Give the rule by which the task's images are partitioned."""
        return self.settings.base_images if task.is_base else self.settings.few_shot_images

    def _fixed_holders(self, task: Task) -> dict[int, list[int]]:
        """Give each class's clients. The lists are empty where the classes are redrawn in every round."""
        holders: dict[int, list[int]] = {label: [] for label in range(task.start, task.stop)}
        for client in range(self.clients) if self.settings.classes == "fixed" else ():
            for label in self._classes(task, NOBODY, client):
                holders[label].append(client)
        return holders

    def _quantity_holders(self, task: Task) -> dict[int, list[int]]:
        """Give each class's clients, so that each client holds `client_classes` classes and each class has a holder."""
        each = min(self.settings.client_classes, task.ways)
        if each * self.clients < task.ways:
            raise UserError(
                f"With federation.client_classes={each} and federation.clients={self.clients}, some of the "
                f"{task.ways} classes of task {task.index} would have no holder. Raise one of the two."
            )
        random = stream(self.seed, "quantity skew", task.index)
        labels = (task.start + random.permutation(task.ways)).tolist()
        holders: dict[int, list[int]] = {label: [] for label in labels}
        for turn, client in enumerate(random.permutation(self.clients).tolist()):
            # The classes first go round the clients once, so that none is left over. The rest are drawn freely.
            dealt = labels[turn :: self.clients]
            drawn = [label for label in random.permutation(labels).tolist() if label not in dealt]
            for label in [*dealt, *drawn][:each]:
                holders[label].append(client)
        return holders

    def _deal(self, task: Task) -> dict[int, np.ndarray]:
        labels, rows = range(task.start, task.stop), self.scenario.train_rows
        if self.scenario.sites is not None:
            return {label: self.scenario.sites[rows[label]] for label in labels}
        if self._rule(task) == "own":  # in turn, so that each client's first shot is the same for any number of shots
            return {label: np.arange(len(rows[label])) % self.clients for label in labels}
        holders = self._quantity_holders(task) if self._rule(task) == "quantity" else self._fixed_holders(task)
        owners = {}
        for label in labels:
            random = stream(self.seed, f"deal {label}", task.index)
            among = random.permutation(holders[label] or range(self.clients))
            if self._rule(task) in ("even", "quantity"):
                owners[label] = np.resize(among, len(rows[label]))
            else:
                owners[label] = random.choice(
                    among, len(rows[label]), p=random.dirichlet([self.settings.alpha] * len(among))
                )
        return owners

    def drawn(self, task: Task, round_index: int) -> list[int]:
        """Give the clients of a round, less those that drop out."""
        random = stream(self.seed, "clients", task.index, round_index)
        drawn = random.choice(self.clients, self.clients_per_round, replace=False)
        return sorted(drawn[random.random(len(drawn)) >= self.settings.dropout].tolist())

    def _classes(self, task: Task, round_index: int, client: int) -> list[int]:
        settings, share = self.settings, self.settings.class_share
        # A real site holds what it holds, and quantity skew has chosen the classes already.
        if self.scenario.sites is not None or self._rule(task) == "quantity":
            return list(range(task.start, task.stop))
        if settings.class_share_max:
            share = float(stream(self.seed, "share", client=client).uniform(share, settings.class_share_max))
        random = stream(
            self.seed, "classes", task.index, NOBODY if settings.classes == "fixed" else round_index, client
        )
        return sorted((task.start + random.permutation(task.ways)[: classes_per_client(share, task.ways)]).tolist())

    def _rows(self, client: int, label: int) -> np.ndarray:
        rows = self.scenario.train_rows[label]
        return rows[self._owners[label] == client] if label in self._owners else rows

    def audience(self, task: Task, round_index: int, audience: str) -> dict[int, list[int]]:
        """Give the clients of an exchange, in order, each with its classes. One with no images is left out."""
        held: dict[int, set[int]] = {}
        for index in range(round_index + 1) if audience == "participants" else [round_index]:
            for client in range(self.clients) if audience == "all" else self.drawn(task, index):
                classes = self._classes(task, index, client)
                held.setdefault(client, set()).update(label for label in classes if len(self._rows(client, label)))
        return {client: sorted(classes) for client, classes in sorted(held.items()) if classes}

    def _participants(self, task: Task) -> dict[int, list[int]]:
        return self.audience(task, task.rounds - 1, "participants")

    def never_held(self, task: Task) -> list[int]:
        held = set().union(*self._participants(task).values())
        return [label for label in range(task.start, task.stop) if label not in held]

    def task_holdings(self, task: Task) -> dict[int, dict[int, int]]:
        """Count, by client and class, the images held in the task's rounds that drew the client."""
        return {
            client: {label: len(self._rows(client, label)) for label in classes}
            for client, classes in self._participants(task).items()
        }

    def holdings(self) -> dict[int, dict[int, int]]:
        """Count, by client and class, the images held in the rounds of all tasks that drew the client."""
        counts: dict[int, dict[int, int]] = {}
        for task in self.scenario.shape.tasks:
            for client, held in self.task_holdings(task).items():
                counts.setdefault(client, {}).update(held)
        return counts

    def overlapping_images(self) -> dict[int, int]:
        """Count the distinct images that drawn clients held of each class whose shots overlap."""
        rows: dict[int, set[int]] = {label: set() for label in self._first_holders}
        for client, held in self.holdings().items():
            for label in held.keys() & rows.keys():
                rows[label].update(self._rows(client, label).tolist())
        return {label: len(distinct) for label, distinct in rows.items()}

    def check(self) -> None:
        if not self._participants(self.scenario.shape.tasks[0]):
            raise UserError(
                "Under this partition no drawn client has an image of the base task. Lower federation.clients or "
                "federation.dropout, or raise federation.alpha or federation.base_rounds."
            )

    def holding(self, task: Task, round_index: int, client: int, classes: list[int]) -> Holding:
        parts = [self._rows(client, label) for label in classes]
        labels = np.repeat(classes, [len(part) for part in parts])
        random = stream(self.seed, "sample", task.index, round_index, client)
        # Sorting by a random rank within each class takes the classes in turn, so a cap spreads evenly over them.
        turn = np.concatenate([random.permutation(len(part)) for part in parts]) + random.random(len(labels))
        sample = np.sort(np.argsort(turn)[: self.settings.client_images or None])
        rows, first = np.concatenate(parts), self._first_holders
        repeated = [at for at in np.flatnonzero(np.isin(labels, list(first))) if first[labels[at]][rows[at]] != client]
        return Holding(rows, labels, sample, rows[np.array(repeated, dtype=int)])
