"""The predictor, its closed-form adaptation, and the weights of its clients.

With C outputs, w_g is (d, C) and a is (r, C), as in the paper's multi-class head. Regression has C = 1.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ffscil.tensors import Tensors

TINY = 1e-12


@dataclass(frozen=True)
class Episode:
    support: Tensor
    support_targets: Tensor
    query: Tensor
    query_targets: Tensor


def prompted(state: Tensors, features: Tensor) -> Tensor:
    """psi = phi + U p."""
    return features + state["fixed/lift"] @ state["prompt"]


def ridge_fit(design: Tensor, residuals: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """a = (Z'Z + lambda I)^-1 Z'r, and that inverse."""
    inverse = torch.linalg.inv(design.T @ design + ridge * torch.eye(design.shape[1]))
    return inverse @ (design.T @ residuals), inverse


def adapt(state: Tensors, episode: Episode, ridge: float) -> tuple[Tensor, Tensor]:
    """The coefficients, and their posterior covariance. Its noise level comes from the support's own residuals."""
    features = prompted(state, episode.support)
    design, residuals = features @ state["basis"], episode.support_targets - features @ state["head"]
    coefficients, inverse = ridge_fit(design, residuals, ridge)
    with torch.no_grad():
        freedom = len(design) - (len(inverse) - ridge * inverse.trace())
        # The prior's term keeps the level from zero where a few shots can be fitted exactly.
        unexplained = (residuals - design @ coefficients).square().sum() + ridge * coefficients.square().sum()
        covariance = (unexplained / freedom.clamp(min=1)).clamp(min=TINY) * inverse
    return coefficients, covariance


def predict(state: Tensors, coefficients: Tensor, features: Tensor) -> Tensor:
    """(w_g + B a)' psi."""
    features = prompted(state, features)
    return features @ state["head"] + (features @ state["basis"]) @ coefficients


def square_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    return (predictions - targets).square().sum(1).mean() / 2


def certainty(covariance: Tensor, weighting: str) -> Tensor:
    """omega: 1 / tr(Sigma), or det(Sigma)^(-1/r)."""
    if weighting == "uniform" or not len(covariance):
        return torch.ones(())
    if weighting == "trace":
        return 1 / covariance.trace()
    return (-torch.linalg.slogdet(covariance).logabsdet / len(covariance)).exp()


def shift_discount(distance: Tensor, strength: float) -> Tensor:
    """1 / (1 + gamma D)."""
    return 1 / (1 + strength * distance)


def orthonormal(basis: Tensor) -> Tensor:
    """The same span. Signs are kept, or the optimiser's moments would point the wrong way."""
    q, r = torch.linalg.qr(basis)
    return q * torch.where(r.diagonal() < 0, -1, 1)
