"""CUDA graphs: thousands of small operations, recorded once and then replayed without Python."""

import os
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ffscil.errors import RunFailed

GRAPHS_VARIABLE = "FFSCIL_CUDA_GRAPHS"
TOLERANCE = 1e-2  # of a result's norm; a graph runs the same kernels, so a real fault is far larger
CURE = f"Set {GRAPHS_VARIABLE}=0 to run without graphs, which is slower."

_recorded: dict[Hashable, Any] = {}


@cache
def _memory_pool(device: torch.device) -> Any:
    return torch.cuda.graph_pool_handle()


def _result_and_gradients(function: Callable[..., Tensor], examples: Sequence[Tensor]) -> list[Tensor]:
    # Other values than those that were recorded, or a graph that ignores its arguments would pass.
    inputs = [(0.9 * tensor).detach().requires_grad_() for tensor in examples]
    result = function(*inputs).clone()
    gradients = torch.autograd.grad(result.square().sum(), inputs)
    return [result.detach(), torch.cat([gradient.flatten() for gradient in gradients])]


@torch.enable_grad()
def _record(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Any:
    """Record the graph, and refuse it unless it gives the function's own result and gradients on this device."""
    examples = tuple(tensor.detach().clone().requires_grad_() for tensor in tensors)
    try:
        graph: Any = torch.cuda.make_graphed_callables(
            function, examples, num_warmup_iters=1, pool=_memory_pool(tensors[0].device)
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RunFailed(f"A CUDA graph could not be recorded. {CURE} The cause: {error}") from error
    # Not from the examples, since those are the graph's own buffers, which a replay overwrites.
    pairs = zip(_result_and_gradients(graph, tensors), _result_and_gradients(function, tensors), strict=True)
    if not all(torch.dist(found, wanted) <= TOLERANCE * wanted.norm() for found, wanted in pairs):
        raise RunFailed(f"A recorded CUDA graph gives other results than its plain operations. {CURE}")
    return graph


def replayed(name: Hashable, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Run `function(*tensors)` on CUDA, with gradients to every tensor.

    The function may not draw random numbers or wait for the device, and `name` stands for all else that it depends on.
    All graphs share their memory, so a result's gradients must be used before the next call.
    """
    if os.environ.get(GRAPHS_VARIABLE) == "0":
        return function(*tensors)
    key = (name, tensors[0].device, torch.backends.cuda.matmul.allow_tf32, *(tensor.shape for tensor in tensors))
    if key not in _recorded:
        _recorded[key] = _record(function, tensors)
    return _recorded[key](*tensors).clone()
