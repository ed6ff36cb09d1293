"""All that the server may know of the sites. The simulation and Flower each implement it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ffscil.method import Phase
from ffscil.protocol.history import Session
from ffscil.tasks import Task
from ffscil.tensors import Tensors

Holdings = dict[int, dict[int, int]]  # by client and class, the number of training images


@dataclass(frozen=True)
class Reply:
    """One site's answer to a download."""

    client: int
    message: Tensors  # as it travels
    bytes_down: int
    losses: dict[str, float] = field(default_factory=dict)
    trained_values: int = 0


class Transport(Protocol):
    def carry(self, download: Tensors, phase: Phase) -> list[Reply]:
        """Take the download to the phase's audience. A site that has no image of the task gives no reply."""


class Sites(Transport, Protocol):
    """The transport of a whole run, which also asks what the sites held and how the model scores."""

    def holdings(self, task: Task) -> Holdings:
        """Give what the task's sites say that they held. It is asked once the task's phases are over."""

    def test(self, state: Tensors, task: Task, never_held: Sequence[int]) -> Session:
        """Count the right answers on the test images of all tasks so far."""


def classes_not_held(task: Task, holdings: Mapping[int, Mapping[int, int]]) -> list[int]:
    held = {label for counts in holdings.values() for label in counts}
    return [label for label in range(task.start, task.stop) if label not in held]
