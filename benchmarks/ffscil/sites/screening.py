"""A server that tries each upload before it uses it, since a real site may send anything."""

from dataclasses import dataclass, field

import torch

from ffscil.addons.hooks import Merge, own_declaration
from ffscil.federation.server import Server
from ffscil.federation.transport import Reply, Transport
from ffscil.method import Method, Phase, Upload
from ffscil.tensors import Tensors

MALFORMED = "its message is malformed"
NOT_FINITE = "its upload holds NaN or infinite values, or leads to them"


@dataclass(frozen=True)
class ScreeningServer(Server):
    steps: Method
    _state: Tensors = field(default_factory=dict)  # before the present exchange

    def exchange(self, state: Tensors, phase: Phase, transport: Transport) -> Tensors:
        self._state.clear()
        self._state.update(state)
        return super().exchange(state, phase, transport)

    def faults(self, replies: list[Reply], phase: Phase) -> dict[int, str]:
        """Say, by client, what is wrong with the replies that cannot be used."""
        if own_declaration(self.steps, phase) == Upload():  # such a phase is work of the server's, and may be long
            return {reply.client: MALFORMED for reply in replies if reply.message}
        faults = {reply.client: fault for reply in replies if (fault := self._fault([reply], phase))}
        sound = [reply for reply in replies if reply.client not in faults]
        if len(sound) > 1 and self._fault(sound, phase):  # each is usable alone, but they do not fit together
            kept = max((self._fitting(first, sound, phase) for first in sound), key=len)
            faults |= {reply.client: MALFORMED for reply in sound if reply.client not in kept}
        return faults

    def _fitting(self, first: Reply, replies: list[Reply], phase: Phase) -> list[int]:
        """List the clients whose replies can be merged with `first`."""
        kept = [first]
        for reply in replies:
            if reply is not first and not self._fault([*kept, reply], phase):
                kept.append(reply)
        return [reply.client for reply in kept]

    def _fault(self, replies: list[Reply], phase: Phase) -> str | None:
        try:
            if not all(tensor.isfinite().all() for reply in replies for tensor in reply.message.values()):
                return NOT_FINITE
            after = self.merged(dict(self._state), sorted(replies, key=lambda reply: reply.client), phase)
        except Exception:  # a method's aggregate may fail in any way on a message that it does not expect
            return MALFORMED
        for name, tensor in after.items():
            before = self._state.get(name)
            was_finite = before is None or before.isfinite().all()  # a method may start a best loss at infinity
            if tensor is not before and was_finite and not tensor.isfinite().all():
                return NOT_FINITE
            if before is not None and tensor.dtype != before.dtype and own_declaration(self.steps, phase):
                return MALFORMED
        return None

    def _received(self, replies: list[Reply], merge: Merge) -> list[Tensors]:
        """Decode the uploads, and refuse one that breaks the method's declaration, even if it could be merged."""
        messages = super()._received(replies, merge)
        upload = own_declaration(self.steps, merge.phase) or Upload()
        if upload.trained and not all(messages):
            raise ValueError("An upload is empty.")
        for message in filter(None, messages):
            if upload.weight and not (message[upload.weight].numel() == 1 and message[upload.weight] > 0):
                raise ValueError("The weight is not one positive number.")
            if upload.features and not self._are_class_statistics(message, upload, merge):
                raise ValueError("The class statistics do not fit the task.")
        return messages

    def _are_class_statistics(self, message: Tensors, upload: Upload, merge: Merge) -> bool:
        assert upload.features is not None
        task, side = merge.phase.task, self.steps.shape.image_side
        with self.step("screening"), torch.no_grad():
            feature = upload.features(merge.download, torch.zeros(1, 3, side, side, dtype=torch.uint8))[0]
        classes, counts, vectors = message["classes"], message["counts"], message.get("means", message.get("sums"))
        labels = classes.tolist()
        return (
            len(set(labels)) == len(labels)
            and all(label in range(task.start, task.stop) for label in labels)
            and counts.shape == classes.shape
            and bool((counts >= 0).all())
            and vectors is not None
            and vectors.shape == (len(labels), *feature.shape)
            and (not upload.gram or message["gram"].shape == (len(feature) * (len(feature) + 1) // 2,))
        )
