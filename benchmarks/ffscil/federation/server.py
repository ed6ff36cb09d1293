"""The server's side of an exchange. It knows the sites only by their replies."""

from dataclasses import dataclass
from statistics import fmean

from ffscil.addons.hooks import Merge, own_declaration, require_trained
from ffscil.addons.quantising import values_in
from ffscil.federation.steps import Party
from ffscil.federation.transport import Reply, Transport
from ffscil.method import Phase
from ffscil.protocol.history import Exchange
from ffscil.tensors import Tensors, byte_count, detached_on_device


@dataclass(frozen=True)
class Server(Party):
    """The party that holds the state. It calls the method's `broadcast` and `aggregate`, and sees no image."""

    def exchange(self, state: Tensors, phase: Phase, transport: Transport) -> Tensors:
        """Broadcast, let the sites update, and give the state after their messages are aggregated."""
        download = self._download(state, phase)
        # In client order, so that sums round alike however the replies arrive.
        replies = sorted(transport.carry(download, phase), key=lambda reply: reply.client)
        self.checkpoint.manifest.history.exchanges.append(_summary(phase, replies))
        merge = Merge(download, phase, self.checkpoint.server_memory)
        return self._aggregated(state, self._received(replies, merge), phase)

    def merged(self, state: Tensors, replies: list[Reply], phase: Phase) -> Tensors:
        """Give the state that these replies would lead to. It changes nothing, and raises if one is malformed."""
        merge = Merge(self._download(state, phase), phase, dict(self.checkpoint.server_memory))
        messages = self._received(replies, merge)
        if upload := own_declaration(self.steps, phase):
            for message in filter(None, messages):
                require_trained(message, upload, merge.download)
        return self._aggregated(state, messages, phase)

    def _download(self, state: Tensors, phase: Phase) -> Tensors:
        with self.step(f"broadcast {phase.name}", phase.task.index, phase.round):
            return self.result(self.steps.broadcast, state, phase)

    def _received(self, replies: list[Reply], merge: Merge) -> list[Tensors]:
        """Give the messages as the method is to see them, after the add-ons."""
        messages = self.add_ons.at_server([reply.message for reply in replies], merge)
        return [detached_on_device(message, self.compute.device) for message in messages]

    def _aggregated(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if not messages:
            return state
        with self.step(f"aggregate {phase.name}", phase.task.index, phase.round):
            return self.result(self.steps.aggregate, state, messages, phase)


def _summary(phase: Phase, replies: list[Reply]) -> Exchange:
    losses = [reply.losses for reply in replies]
    return Exchange(
        task=phase.task.index,
        round=phase.round,
        phase=phase.name,
        clients=[reply.client for reply in replies],
        bytes_down=sum(reply.bytes_down for reply in replies),
        bytes_up=sum(byte_count(reply.message) for reply in replies),
        trained_values=max((reply.trained_values for reply in replies), default=0),
        shared_values=max((values_in(reply.message) for reply in replies), default=0),
        losses={key: fmean(one[key] for one in losses if key in one) for key in sorted(set().union(*losses))},
    )
