"""FedProx (Li et al., 2020): a client's loss gains (mu / 2) |w - w_global|^2."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ffscil.addons.hooks import AddOn, SiteStep, Turn, require_trained
from ffscil.errors import UserError
from ffscil.method import Method, Update
from ffscil.tensors import Tensors


@dataclass(frozen=True)
class Pulled:
    """A tensor that got the term, because it began with the value of a declared one."""

    position: int  # among all tensors that the step's optimisers train
    tensor: Tensor
    names: tuple[str, ...]  # of the declared tensors with that value


class Proximal(AddOn):
    """Adds the term's gradient, mu (w - w_global), in every backward pass, so it needs no part in the method's loop.

    A tensor is recognised at its optimiser's first step, where it still equals the download. That step needs no term,
    since the gradient is then zero. A private parameter may begin with the same value, which shows only once the upload
    is there. The client's step is then repeated without a term on that parameter.
    """

    setting = "client.proximal"

    def __init__(self, method: Method, mu: float) -> None:
        super().__init__(method)
        self.mu = mu

    def obstacle(self) -> str | None:
        return self.why_nothing_is_trained()

    def notes(self, is_real: bool) -> list[str]:
        return [f"{self.setting}={self.mu:g} adds FedProx's term on the trained parameters"]

    def at_site(self, step: SiteStep, turn: Turn) -> Update:
        upload = self.upload(turn.phase)
        if not upload.trained:
            return step(turn)
        starts = upload.parameters(turn.download)
        untouched = replace(turn, private={name: tensor.clone() for name, tensor in turn.private.items()})
        accelerators = [device for device in {start.device for start in starts.values()} if device.type != "cpu"]
        with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cuda"):
            update, pulled = self._with_term(step, turn, starts, spared=())
        if not update.message:
            return update
        require_trained(update.message, upload, turn.download)
        if spared := [one.position for one in self._not_uploaded(pulled, starts, update.message)]:
            update, _ = self._with_term(step, untouched, starts, spared)
        return update

    def _with_term(
        self, step: SiteStep, turn: Turn, starts: Tensors, spared: Collection[int]
    ) -> tuple[Update, list[Pulled]]:
        """Run the step with a term on each tensor that begins as one of `starts`, but for the `spared` positions."""
        positions: dict[Tensor, int] = {}
        pulled: list[Pulled] = []

        def pull_new_tensors(optimiser: torch.optim.Optimizer, *_: Any) -> None:
            for tensor in (tensor for group in optimiser.param_groups for tensor in group["params"]):
                if tensor in positions or not tensor.requires_grad:
                    continue
                position = positions[tensor] = len(positions)
                names = tuple(name for name, start in starts.items() if _same(start, tensor))
                if names and position not in spared:
                    hooks.enter_context(self._pull(tensor, starts[names[0]]))
                    pulled.append(Pulled(position, tensor, names))

        with ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_pre_hook(pull_new_tensors))
            return step(turn), pulled

    def _not_uploaded(self, pulled: list[Pulled], starts: Tensors, message: Tensors) -> list[Pulled]:
        """Find the pulled tensors that the upload does not hold. The term did nothing to one that has not moved."""
        moved = [one for one in pulled if not _same(one.tensor, starts[one.names[0]])]
        changed = [name for name, start in starts.items() if not _same(start, message[name])]
        sources = {name: _source([one for one in moved if name in one.names], message[name]) for name in changed}
        # A method may upload a tensor that it has computed from the trained one, which can then only be counted.
        unexplained = [name for name in changed if sources[name] is None]
        spare = [one for one in moved if one.position not in sources.values()]
        for name in unexplained:
            candidates = [one for one in spare if name in one.names]
            wanted = sum(other in candidates[0].names for other in unexplained) if candidates else 1
            if len(candidates) < wanted:
                raise UserError(
                    f"{self.setting} cannot reach the trained tensor '{name}'. Train a whole copy of the downloaded "
                    "tensor with an optimiser of torch.optim, or leave out the setting."
                )
            if len(candidates) > wanted:
                raise UserError(
                    f"{self.setting} cannot tell the trained tensor '{name}' from another that begins with its value. "
                    "Upload the very tensor that the optimiser trains, and no copy, or leave out the setting."
                )
        return [one for one in spare if not set(one.names) & set(unexplained)]

    def _pull(self, tensor: Tensor, start: Tensor) -> Any:
        return tensor.register_hook(lambda gradient: gradient + self.mu * (tensor.detach() - start))


def _source(candidates: list[Pulled], uploaded: Tensor) -> int | None:
    """Return the position of the one candidate that was uploaded, if its value or else its memory shows which."""
    equal = [one for one in candidates if _same(one.tensor, uploaded)]
    if len(equal) > 1:
        equal = [one for one in equal if one.tensor.data_ptr() == uploaded.data_ptr()]
    return equal[0].position if len(equal) == 1 else None


def _same(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)
