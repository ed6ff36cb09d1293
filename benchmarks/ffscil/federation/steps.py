"""How the server and the sites call a method: each step has its own random numbers, and its result is checked."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from ffscil.addons.hooks import NO_ADD_ONS, AddOns
from ffscil.devices import Compute
from ffscil.federation.checkpoint import Checkpoint
from ffscil.method import Phase, Update
from ffscil.protocol.returns import require_tensors
from ffscil.randomness import NOBODY, derive_seed
from ffscil.tensors import Tensors, detached_on_device


class Steps(Protocol):
    """The part of the method contract that an exchange uses."""

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors: ...

    def client_update(self, message: Tensors, private: Tensors, data: Any, phase: Phase) -> Update: ...

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors: ...


@dataclass(frozen=True)
class Party:
    """What the server and a site have in common."""

    steps: Steps
    checkpoint: Checkpoint
    compute: Compute
    seed: int
    add_ons: AddOns = field(default=NO_ADD_ONS, kw_only=True)

    def step(
        self, purpose: str, task: int = NOBODY, round_index: int = NOBODY, client: int = NOBODY
    ) -> AbstractContextManager[None]:
        return self.compute.step(derive_seed(self.seed, purpose, task, round_index, client))

    def result(self, step: Callable[..., Tensors], *given: Any) -> Tensors:
        """Call one of the method's steps, check that it returned named tensors, and move them to the device."""
        tensors = step(*given)
        require_tensors(step, tensors)
        return detached_on_device(tensors, self.compute.device)
