"""A simulated federation, whose sites take their turns in the server's own process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ffscil.addons.hooks import NO_ADD_ONS, AddOns
from ffscil.devices import Compute
from ffscil.federation.checkpoint import Checkpoint
from ffscil.federation.progress import Progress
from ffscil.federation.rounds import run_rounds
from ffscil.federation.server import Server
from ffscil.federation.site import Site
from ffscil.federation.transport import Holdings, Reply
from ffscil.method import LocalData, Method, Phase
from ffscil.protocol.evaluation import Evaluator
from ffscil.protocol.history import RoundScore, Session
from ffscil.protocol.partition import Partition
from ffscil.protocol.spot_check import Prober, spot_check
from ffscil.tasks import Task
from ffscil.tensors import Tensors


@dataclass(frozen=True)
class InProcess:
    """A transport that calls each site directly."""

    server: Server
    audience: Callable[[Phase], Iterable[tuple[int, Any]]]  # each client's number and data

    def carry(self, download: Tensors, phase: Phase) -> list[Reply]:
        return [self._site(client).reply(download, phase, data) for client, data in self.audience(phase)]

    def _site(self, client: int) -> Site:
        server = self.server
        return Site(server.steps, server.checkpoint, server.compute, server.seed, client, add_ons=server.add_ons)


@dataclass(frozen=True)
class SimulatedSites:
    """The sites that a partition makes of one data set."""

    server: Server
    partition: Partition
    evaluator: Evaluator
    served: Callable[[Phase], None]  # called after each site's turn
    spot_checks: bool = False  # whether each session is checked for answers that depend on their batch

    def carry(self, download: Tensors, phase: Phase) -> list[Reply]:
        return InProcess(self.server, self._audience).carry(download, phase)

    def _audience(self, phase: Phase) -> Iterator[tuple[int, LocalData]]:
        images, device = self.partition.scenario.train_images, self.server.compute.device
        for client, classes in self.partition.audience(phase.task, phase.round, phase.audience).items():
            holding = self.partition.holding(phase.task, phase.round, client, classes)
            labels = torch.from_numpy(holding.labels).to(device, torch.int64)
            yield (
                client,
                LocalData(client, labels, images, holding.rows, holding.sample, holding.repeated),
            )
            self.served(phase)

    def holdings(self, task: Task) -> Holdings:
        return self.partition.task_holdings(task)

    def test(self, state: Tensors, task: Task, never_held: Sequence[int]) -> Session:
        evaluator = replace(self.evaluator, never_held=list(never_held))
        with self.server.step("test", task.index):
            strict = evaluator.strict_answers(state, task)
            session = evaluator.session(state, task, strict)
        if self.spot_checks:
            prober = Prober(evaluator.method, state, task, never_held, self.server.compute)
            spot_check(prober, strict, evaluator.strict_rows(task), self.partition.scenario.test_images)
        return session

    def score_round(self, state: Tensors, phase: Phase) -> None:
        """Note the accuracy that the task would end with now. It ends and tests a copy, so the run never notices."""
        task, copy = phase.task, {name: tensor.clone() for name, tensor in state.items()}
        try:
            with self.server.step("end", task.index):
                copy = self.server.result(self.evaluator.method.end_task, copy, task)
            with self.server.step("test", task.index):
                accuracy = self.evaluator.strict_accuracy(copy, task)
        except Exception:
            # A method need not be able to answer before its last phase. A real fault shows when the task ends.
            return
        scores = self.server.checkpoint.manifest.history.round_scores
        scores.append(RoundScore(task=task.index, round=phase.round, accuracy=accuracy))


@dataclass(frozen=True)
class Federation:
    method: Method
    partition: Partition
    evaluator: Evaluator
    checkpoint: Checkpoint
    compute: Compute
    spot_checks: bool = False  # whether each session is checked for answers that depend on their batch
    add_ons: AddOns = NO_ADD_ONS

    def run(self, progress: Progress, after_commit: Callable[[], None]) -> Tensors:
        """Go on from the checkpoint to the end of the last task, and return the final state."""
        for _ in self.commits(progress):
            after_commit()
        return self.checkpoint.state()

    def commits(self, progress: Progress) -> Iterator[None]:
        """Go on from the checkpoint to the end of the last task, pausing after every commit."""
        server = Server(self.method, self.checkpoint, self.compute, self.partition.seed, add_ons=self.add_ons)
        sites = SimulatedSites(server, self.partition, self.evaluator, progress.served, self.spot_checks)
        after_round = sites.score_round if self.evaluator.settings.every_round else None
        return run_rounds(server, self.method, sites, progress, after_round)


def simulate_exchange(server: Server, state: Tensors, phase: Phase, clients: Iterable[tuple[int, Any]]) -> Tensors:
    """Run one exchange outside the round loop. `clients` gives each one's number and data, in order."""
    return server.exchange(state, phase, InProcess(server, lambda phase: clients))
