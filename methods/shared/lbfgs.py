"""L-BFGS (Liu and Nocedal, 1989) on many independent problems at once, with no wait for the host.

Each row follows the rules of `torch.optim.LBFGS` with its defaults and no line search. Where that class would leave its
loop, a row stands still until the next step.
"""

from collections.abc import Callable

import torch
from torch import Tensor

ITERATIONS_PER_STEP = 20
HISTORY = 100
GRADIENT_TOLERANCE, CHANGE_TOLERANCE, LEAST_CURVATURE = 1e-7, 1e-9, 1e-10

Objective = Callable[[Tensor], tuple[Tensor, Tensor]]  # from points (row, value) to their losses and gradients


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (vectors[:, None] @ matrices.mT)[:, 0]


class InverseHessian:
    """Each row's estimate from its last pairs of a move s and the change y of the gradient.

    It is kept in the compact form of Byrd, Nocedal and Schnabel (1994), so a product needs no loop over the pairs.
    R_ij is s_i . y_j where pair i is no newer than pair j, and else 0. A new pair takes the slot of the oldest.
    """

    def __init__(self, rows: int, width: int, history: int) -> None:
        self.moves, self.changes = torch.zeros(rows, history, width), torch.zeros(rows, history, width)
        self.curvatures = torch.zeros(rows, history)  # s_i . y_i
        self.r_inverse = torch.zeros(rows, history, history)
        self.scale = torch.ones(rows)
        self.pairs_seen = torch.zeros(rows, dtype=torch.int64)

    def add(self, move: Tensor, change: Tensor, wanted: Tensor) -> None:
        """Add the pair to the rows that are `wanted`, if its curvature is positive."""
        curvature = (move * change).sum(1)
        accepted = wanted & (curvature > LEAST_CURVATURE)
        rows, slot = torch.arange(len(move)), self.pairs_seen % self.moves.shape[1]
        for table, new in ((self.moves, move), (self.changes, change)):
            table[rows, slot] = torch.where(accepted[:, None], new, table[rows, slot])
        replaced = accepted[:, None] & (torch.arange(self.moves.shape[1]) == slot[:, None])
        self.curvatures = torch.where(replaced, curvature[:, None], self.curvatures)

        # R is triangular in the order of age, so its inverse just loses the oldest pair's row and gains a column.
        others = self.r_inverse.masked_fill(replaced[:, :, None] | replaced[:, None, :], 0)
        column = (-_times(others, _times(self.moves, change))).masked_fill(replaced, 1) / curvature[:, None]
        self.r_inverse = torch.where(replaced[:, None, :], column[:, :, None], others)
        self.scale = torch.where(accepted, curvature / change.square().sum(1), self.scale)
        self.pairs_seen = torch.where(accepted, self.pairs_seen + 1, self.pairs_seen)

    def times(self, vectors: Tensor) -> Tensor:
        """Multiply by the estimate. Each of the usual recursion's two loops is a product with the inverse of R."""
        first = _times(self.r_inverse, _times(self.moves, vectors))
        scaled = self.scale[:, None] * (vectors - _times(self.changes.mT, first))
        second = _times(self.r_inverse.mT, self.curvatures * first - _times(self.changes, scaled))
        return scaled + _times(self.moves.mT, second)


class BatchedLBFGS:
    """An optimiser that treats each row of `points` as a problem of its own."""

    def __init__(self, points: Tensor, rate: float, history: int = HISTORY) -> None:
        self.points = points
        self.rate = rate
        self._estimate = InverseHessian(len(points), points.shape[1], history)
        self._last_move, self._last_gradient = torch.zeros_like(points), torch.zeros_like(points)
        self._started = torch.zeros(len(points), dtype=torch.bool)

    def step(self, objective: Objective) -> None:
        loss, gradient = objective(self.points)
        active = gradient.abs().amax(1) > GRADIENT_TOLERANCE
        for iteration in range(1, ITERATIONS_PER_STEP + 1):
            active = self._move(gradient, active)
            if iteration < ITERATIONS_PER_STEP:
                loss_before = loss
                loss, gradient = objective(self.points)
                active &= gradient.abs().amax(1) > GRADIENT_TOLERANCE
                active &= self._last_move.abs().amax(1) > CHANGE_TOLERANCE
                active &= (loss - loss_before).abs() >= CHANGE_TOLERANCE

    def _move(self, gradient: Tensor, active: Tensor) -> Tensor:
        """Move the active rows whose direction still descends, and return those."""
        self._estimate.add(self._last_move, gradient - self._last_gradient, active)
        direction = self._estimate.times(-gradient)
        # Nothing is known of the curvature before a row's first move, so that one is kept short.
        length = self.rate * (1 / gradient.abs().sum(1)).clamp(max=1).masked_fill(self._started, 1)
        move = length[:, None] * direction
        self._last_move = torch.where(active[:, None], move, self._last_move)
        self._last_gradient = torch.where(active[:, None], gradient, self._last_gradient)
        self._started |= active
        moving = active & ((gradient * direction).sum(1) <= -CHANGE_TOLERANCE)
        self.points = torch.where(moving[:, None], self.points + move, self.points)
        return moving
