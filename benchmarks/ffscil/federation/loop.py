"""The round loop: it draws clients, carries and counts messages, and commits after every exchange."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from statistics import fmean

import torch

from ffscil.devices import Compute
from ffscil.errors import RunFailed
from ffscil.federation.checkpoint import Checkpoint
from ffscil.federation.meters import Meters
from ffscil.federation.progress import Progress
from ffscil.method import LocalData, Method, Phase, Update
from ffscil.protocol.evaluation import Evaluator
from ffscil.protocol.partition import Partition
from ffscil.randomness import NOBODY, derive_seed
from ffscil.runs.record import Exchange
from ffscil.tensors import Tensors, by_group, byte_count, digest, settled, value_count


@dataclass(frozen=True)
class Federation:
    method: Method
    partition: Partition
    evaluator: Evaluator
    checkpoint: Checkpoint
    compute: Compute

    def run(self, progress: Progress, after_commit: Callable[[], None]) -> Tensors:
        """Go on from the checkpoint to the end of the last task, and return the final state."""
        for _ in self.commits(progress):
            after_commit()
        return self.checkpoint.state()

    def commits(self, progress: Progress) -> Iterator[None]:
        """The same, pausing after every commit."""
        manifest, meters = self.checkpoint.manifest, Meters(self.compute.device)
        history = manifest.history
        if self.checkpoint.exists:
            state = self.checkpoint.state()
        else:
            with self._step("initial state"):
                state = self._settled(self.method.initial_state())

        for task in self.method.shape.tasks[manifest.task :]:
            if manifest.phase == 0:
                with meters.timed(history.train_seconds, task.index), self._step("start", task.index):
                    state = self._settled(self.method.start_task(state, task))
            for position, phase in list(enumerate(self.method.phases(task)))[manifest.phase :]:
                with meters.timed(history.train_seconds, task.index):
                    state = self._exchange(state, phase, progress)
                meters.note(history)
                self.checkpoint.commit(state, task.index, position + 1)
                yield
            progress.describe(f"task {task.index}, closing")
            with meters.timed(history.train_seconds, task.index), self._step("end", task.index):
                state = self._settled(self.method.end_task(state, task))
            progress.describe(f"task {task.index}, testing")
            with meters.timed(history.test_seconds, task.index), self._step("test", task.index):
                history.sessions.append(self.evaluator.session(state, task))
            progress.tested(task)
            meters.note(history)
            if task == self.method.shape.tasks[-1]:
                manifest.private.clear()
            self.checkpoint.commit(state, task.index + 1, 0)
            yield

    def _step(
        self, purpose: str, task: int = NOBODY, round_index: int = NOBODY, client: int = NOBODY
    ) -> AbstractContextManager[None]:
        return self.compute.step(derive_seed(self.partition.seed, purpose, task, round_index, client))

    def _settled(self, tensors: Tensors) -> Tensors:
        return settled(tensors, self.compute.device)

    def _exchange(self, state: Tensors, phase: Phase, progress: Progress) -> Tensors:
        task = phase.task
        progress.describe(f"task {task.index}, round {phase.round + 1}/{task.rounds}")
        with self._step(f"broadcast {phase.name}", task.index, phase.round):
            download = self._settled(self.method.broadcast(state, phase))
        sent = digest(download)

        updates: dict[int, Update] = {}
        bytes_down = 0
        for client, classes in self.partition.audience(task, phase.round, phase.audience).items():
            bytes_down += self._deliver(download, client)
            updates[client] = self._update(download, self._local_data(phase, client, classes), phase)
            if digest(download) != sent:
                raise RunFailed("A client changed its download in place. Clone a tensor before training it.")
            progress.served(phase)

        messages = [update.message for update in updates.values()]
        losses = [update.losses for update in updates.values()]
        self.checkpoint.manifest.history.exchanges.append(
            Exchange(
                task=task.index,
                round=phase.round,
                phase=phase.name,
                clients=list(updates),
                bytes_down=bytes_down,
                bytes_up=sum(map(byte_count, messages)),
                trained_values=max((update.trained_values for update in updates.values()), default=0),
                shared_values=max(map(value_count, messages), default=0),
                losses={key: fmean(one[key] for one in losses if key in one) for key in sorted(set().union(*losses))},
            )
        )
        if not messages:
            return state
        with self._step(f"aggregate {phase.name}", task.index, phase.round):
            return self._settled(self.method.aggregate(state, messages, phase))

    def _local_data(self, phase: Phase, client: int, classes: list[int]) -> LocalData:
        holding = self.partition.holding(phase.task, phase.round, client, classes)
        labels = torch.from_numpy(holding.labels).to(self.compute.device, torch.int64)
        return LocalData(client, labels, self.partition.scenario.train_images, holding.rows, holding.sample)

    def _deliver(self, download: Tensors, client: int) -> int:
        """The bytes that must travel: a client keeps the named groups of its downloads until they change."""
        has = self.checkpoint.manifest.delivered.setdefault(client, {})
        groups = by_group(download)
        total = byte_count(groups.pop("", {}))
        for name, group in groups.items():
            if has.get(name) != (content := digest(group)):
                has[name] = content
                total += byte_count(group)
        return total

    def _update(self, download: Tensors, data: LocalData, phase: Phase) -> Update:
        private = self.checkpoint.private(data.client)
        with self._step(f"client {phase.name}", phase.task.index, phase.round, data.client):
            update = self.method.client_update(dict(download), private, data, phase)
        message = self._settled(update.message)
        broken = [f"the loss '{name}'" for name, value in update.losses.items() if not math.isfinite(value)]
        broken = broken or [f"the upload '{name}'" for name, tensor in message.items() if not tensor.sum().isfinite()]
        if broken:
            raise RunFailed(
                f"In task {phase.task.index}, round {phase.round + 1}, {broken[0]} of client {data.client} became NaN "
                "or infinite, so the run has no result. Lower the method's learning rate."
            )
        if update.private is not None:
            self.checkpoint.keep_private(data.client, self._settled(update.private))
        return Update(message, None, update.losses, update.trained_values)
