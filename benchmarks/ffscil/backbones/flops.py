"""Counting floating-point operations, so that the count depends on no cache, precision, kernel or device.

The count has the matrix products, convolutions and factorisations, forwards and backwards, with a multiplication and an
addition as two operations. As is usual, it leaves out elementwise work, such as activations and an optimiser's step.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_is_counting: ContextVar[bool] = ContextVar("is_counting", default=False)
_times: ContextVar[int] = ContextVar("times", default=1)


def _factorisation(cost: Callable[[int, int], float]) -> Callable[..., int]:
    """Make the formula for a batch of matrices from the cost of one, given its longer and its shorter side."""

    def formula(result: Any, matrices: Tensor, *others: Any) -> int:
        *batch, rows, columns = matrices.shape
        return math.prod(batch) * round(cost(max(rows, columns), min(rows, columns)))

    return formula


def _substitution(solution: Tensor, matrices: Tensor) -> int:
    """Count the operations that solve one triangular system."""
    return solution.numel() * matrices.shape[-1]


_lu = _factorisation(lambda m, n: 2 / 3 * n**3)
_svd = _factorisation(lambda m, n: 6 * m * n**2 + 20 * n**3)

# The operations that torch has no formula for. Each takes the result and then the arguments. The factorisations have
# their usual leading terms, since the iterations that a library really takes depend on the values.
MORE_FORMULAS: dict[str, Callable[..., int]] = {
    "mkldnn._linear_pointwise": lambda result, x, *_: 2 * result.numel() * x.shape[-1],
    "aten.dot": lambda result, x, y: 2 * x.numel(),
    "aten.mv": lambda result, matrix, vector: 2 * matrix.numel(),
    "aten.addmv": lambda result, start, matrix, vector: 2 * matrix.numel(),
    "aten.addmm_": lambda result, start, left, right: 2 * result.numel() * left.shape[-1],
    "aten._cdist_forward": lambda result, x, *_: 2 * result.numel() * x.shape[-1],
    "aten._euclidean_dist": lambda result, x, y: 2 * result.numel() * x.shape[-1],
    "aten._linalg_solve_ex": lambda result, a, b: _lu(result, a) + 2 * _substitution(result[0], a),
    "aten.linalg_solve_triangular": lambda result, a, b: _substitution(result, a),
    "aten.cholesky_solve": lambda result, b, a, *_: 2 * _substitution(result, a),
    "aten.linalg_cholesky_ex": _factorisation(lambda m, n: n**3 / 3),
    "aten.linalg_inv_ex": _factorisation(lambda m, n: 2 * n**3),
    "aten.linalg_qr": _factorisation(lambda m, n: 4 * m * n**2 - 4 / 3 * n**3),
    "aten._linalg_eigh": _factorisation(lambda m, n: 9 * n**3),
    "aten._linalg_svd": _svd,
    "aten.linalg_pinv": _svd,
}


class FlopCounter(TorchDispatchMode):
    """The sum of the operations inside it.

    It uses the formulas of torch's FlopCounterMode, whose own tracking of modules breaks `torch.autograd.grad`.
    """

    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operation = kwargs or {}, function.overloadpacket
        if torch.is_inference_mode_enabled():  # there, a linear layer arrives whole, and not as its product
            with self:
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = function(*args, **kwargs)
        if formula := MORE_FORMULAS.get(str(operation)):
            self.total += _times.get() * formula(result, *args)
        elif operation in flop_registry:
            self.total += _times.get() * flop_registry[operation](*args, **kwargs, out_val=result)
        return result


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def counting() -> Iterator[FlopCounter]:
    """Count the operations inside. Attention is computed as plain products there, so results may round differently."""
    with _set(_is_counting, True), sdpa_kernel(SDPBackend.MATH), FlopCounter() as counter:
        yield counter


def is_counting() -> bool:
    """Tell whether operations are being counted. A shortcut that would hide some from the count is then not taken."""
    return _is_counting.get()


@contextmanager
def counted(times: int) -> Iterator[None]:
    """Count the operations inside this many times, which may be 0."""
    with _set(_times, times * _times.get()):
        yield
