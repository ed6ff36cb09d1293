"""A site's side of an exchange. Its images and its private state never leave it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ffscil.addons.hooks import Turn
from ffscil.errors import RunFailed
from ffscil.federation.steps import Party
from ffscil.federation.transport import Reply
from ffscil.method import Phase, Update
from ffscil.protocol.returns import NotFinite, kind_of, located, require_tensors, wrong_return
from ffscil.tensors import Tensors, by_group, byte_count, detached_on_device, digest


@dataclass(frozen=True)
class Site(Party):
    """One client. `checkpoint` keeps its private state and what it has downloaded. Simulated sites share the run's."""

    client: int
    is_real: bool = False  # a real site keeps secrets from the server, which knows the run's seed

    def reply(self, download: Tensors, phase: Phase, data: Any) -> Reply:
        bytes_down = self._receive(download)
        sent = digest(download)
        update = self._update(download, phase, data)
        if digest(download) != sent:
            raise RunFailed(
                f"{located(self.steps.client_update)} changed its download in place. Clone a tensor before training it."
            )
        return Reply(self.client, update.message, bytes_down, update.losses, update.trained_values)

    def _receive(self, download: Tensors) -> int:
        """Count the bytes that must travel. A site keeps the named groups of its downloads until they change."""
        has = self.checkpoint.manifest.delivered.setdefault(self.client, {})
        groups = by_group(download)
        total = byte_count(groups.pop("", {}))
        for name, group in groups.items():
            if has.get(name) != (content := digest(group)):
                has[name] = content
                total += byte_count(group)
        return total

    def _update(self, download: Tensors, phase: Phase, data: Any) -> Update:
        turn = Turn(download, self.checkpoint.private(self.client), data, phase, self.client, self.is_real)
        with self.step(f"client {phase.name}", phase.task.index, phase.round, self.client):
            update = self.add_ons.at_site(self._client_update, turn)
        if update.private is not None:
            self.checkpoint.keep_private(self.client, detached_on_device(update.private, self.compute.device))
        return Update(
            detached_on_device(update.message, self.compute.device), None, update.losses, update.trained_values
        )

    def _client_update(self, turn: Turn) -> Update:
        """Call the method's own step, and check what it returns."""
        update = self.steps.client_update(dict(turn.download), turn.private, turn.data, turn.phase)
        if not isinstance(update, Update):
            raise wrong_return(self.steps.client_update, kind_of(update), "an Update, such as Update(tensors)")
        require_tensors(self.steps.client_update, update.message, " as its message")
        message = detached_on_device(update.message, self.compute.device)
        self._require_finite(message, update.losses, turn.phase)
        if update.private is not None:
            require_tensors(self.steps.client_update, update.private, " as its private state")
        return replace(update, message=message)

    def _require_finite(self, message: Tensors, losses: dict[str, float], phase: Phase) -> None:
        broken = [f"the loss '{name}'" for name, value in losses.items() if not math.isfinite(value)]
        broken = broken or [f"the upload '{name}'" for name, tensor in message.items() if not tensor.sum().isfinite()]
        if broken:
            raise NotFinite(
                f"In task {phase.task.index}, round {phase.round + 1}, {broken[0]} of client {self.client} became NaN "
                "or infinite, so the run has no result. Lower the method's learning rate."
            )
