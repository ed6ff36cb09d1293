"""CUDA graphs: thousands of small operations, recorded once and then replayed without Python."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_recorded: dict[Hashable, Any] = {}


@cache
def _memory_pool(device: torch.device) -> Any:
    return torch.cuda.graph_pool_handle()


def replayed(name: Hashable, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Run `function(*tensors)` on CUDA, with gradients to every tensor.

    The function may not draw random numbers or wait for the device, and `name` stands for all else that it depends on.
    All graphs share their memory, so a result's gradients must be used before the next call.
    """
    device = tensors[0].device
    key = (name, device, torch.backends.cuda.matmul.allow_tf32, *(tensor.shape for tensor in tensors))
    if key not in _recorded:
        examples = tuple(tensor.detach().clone().requires_grad_() for tensor in tensors)
        with torch.enable_grad():
            _recorded[key] = torch.cuda.make_graphed_callables(
                function, examples, num_warmup_iters=1, pool=_memory_pool(device)
            )
    return _recorded[key](*tensors).clone()
