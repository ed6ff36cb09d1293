"""One run of a study, on the harness's exchanges and checkpoints."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ffscil.devices import Compute
from ffscil.federation.checkpoint import Checkpoint
from ffscil.federation.server import Server
from ffscil.federation.simulation import simulate_exchange
from ffscil.federation.steps import Steps
from ffscil.io.console import say
from ffscil.method import TRAIN, Phase, Task
from ffscil.randomness import derive_seed, stream
from ffscil.runs.identity import CHECKPOINT_DIR
from ffscil.tensors import Tensors

COMMIT_SECONDS = 5.0  # a study's round may take milliseconds, far less than a commit


def rounds(count: int, name: str = TRAIN) -> list[Phase]:
    return [Phase(Task(0, 0, 0, count), index, name) for index in range(count)]


def drawn_clients(seed: int, round_index: int, clients: int, count: int) -> list[int]:
    return sorted(stream(seed, "clients", 0, round_index).choice(clients, count, replace=False).tolist())


@dataclass(frozen=True)
class Trial:
    directory: Path
    seed: int
    compute: Compute

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.directory / CHECKPOINT_DIR, self.compute.device)

    def seeded(self, purpose: str) -> Any:
        return self.compute.step(derive_seed(self.seed, purpose))

    def federate(
        self,
        steps: Steps,
        initial_state: Callable[[], Tensors],
        phases: Sequence[Phase],
        clients: Callable[[Phase], Iterable[tuple[int, Any]]],
    ) -> Tensors:
        """The state after all phases. It goes on from the checkpoint, if there is one."""
        checkpoint = self.checkpoint
        server = Server(steps, checkpoint, self.compute, self.seed)
        if checkpoint.exists:
            checkpoint.verify()
            say(f"resuming after exchange {checkpoint.manifest.phase} of {len(phases)}")
            state = checkpoint.state()
        else:
            with server.step("initial state"):
                state = server.result(initial_state)
        committed = time.monotonic()
        for position in range(checkpoint.manifest.phase, len(phases)):
            state = simulate_exchange(server, state, phases[position], clients(phases[position]))
            if time.monotonic() - committed > COMMIT_SECONDS:
                checkpoint.commit(state, 0, position + 1)
                say(f"  exchange {position + 1} of {len(phases)}")
                committed = time.monotonic()
        checkpoint.manifest.private.clear()
        checkpoint.commit(state, 0, len(phases))
        return state
