"""What keeps the feature cache from serving another network's features, with nothing for a method to declare."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves, tree_map_only

from ffscil.backbones.flops import counted
from ffscil.io.files import hash_json
from ffscil.tensors import digest

SAMPLED_VALUES = 8  # of each parameter
# These give no tensor, and tell Python nothing about a tensor's values.
VALUE_FREE = ("__get__", "__len__", "size", "dim", "numel", "is_floating_point", "__setitem__", "_assert")


class Seal:
    """A mark of a network as it was loaded. Its cached features hold only for as long as the mark is intact."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._structure = model, _structure(model)
        # They are views, so they also show a change through `.data`, which leaves no other sign.
        self._samples = [
            weight.detach().flatten()[:: max(1, weight.numel() // SAMPLED_VALUES)] for weight in model.parameters()
        ]
        self._values = torch.cat(self._samples)

    def is_intact(self) -> bool:
        return self._structure == _structure(self._model) and torch.equal(self._values, torch.cat(self._samples))


def _structure(model: nn.Module) -> list[object]:
    """List the layers, their hooks and replaced `forward` functions, and where their tensors are."""
    parts: list[object] = []
    for layer in model.modules():
        parts += [id(layer), *layer._forward_hooks, *layer._forward_pre_hooks, "forward" in vars(layer)]
        parts += [(id(weight), weight.data_ptr()) for weight in layer._parameters.values() if weight is not None]
    return parts


class _Trace(TorchFunctionMode):
    """A log of each operation inside it, with its numbers and with the content of each tensor from outside."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[str] = []
        self.is_complete = True  # until Python reads a value, after which it could take another path for other images
        self.outside: list[tuple[Tensor, int]] = []  # each with its version, which a change in place raises
        self._made: dict[int, tuple[str, Tensor]] = {}  # a tensor is kept, so that no other gets its id

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = resolve_name(function) or function.__name__
        self.steps.append(f"{name}{tree_map_only((Tensor, np.ndarray), self._name, (args, kwargs))}")
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        for place, tensor in enumerate(tensors):
            self._made[id(tensor)] = f"{len(self.steps)}.{place}", tensor
        self.is_complete &= bool(tensors) or name.endswith(VALUE_FREE)
        return result

    def _name(self, tensor: Tensor | np.ndarray) -> str:
        if id(tensor) in self._made:
            return self._made[id(tensor)][0]
        if isinstance(tensor, np.ndarray) or tensor.is_inference():  # these have no version to watch
            self.is_complete = False
            return ""
        self.outside.append((tensor, tensor._version))
        return digest({"": tensor})


def computation_key(network: Callable[[Tensor], Tensor], probe: Tensor) -> bytes | None:
    """Hash all that `network` does to its input, by following one pass of `probe`.

    Give None if no key can stand for it: if it draws random numbers, changes a tensor that it did not make, or reads a
    tensor's values in Python.
    """
    random_state = _random_state(probe.device)
    with torch.no_grad(), counted(0), _Trace() as trace:
        network(probe)
    is_pure = all(tensor._version == version for tensor, version in trace.outside)
    if trace.is_complete and is_pure and torch.equal(random_state, _random_state(probe.device)):
        return hash_json(trace.steps).encode()
    return None


def _random_state(device: torch.device) -> Tensor:
    states = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return torch.cat([torch.get_rng_state(), *states])
