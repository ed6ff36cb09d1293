"""Gram matrices and their roots, which stay valid when they are rounded or noisy. All is in fp64 on the CPU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def triangle(matrix: Tensor) -> Tensor:
    """Return the upper triangle, row by row."""
    return matrix[_upper(len(matrix))]


def upper_matrix(values: Tensor) -> Tensor:
    """Build the matrix with this upper triangle, and zeros below it."""
    size = math.isqrt(2 * len(values))
    matrix = torch.zeros(size, size, dtype=torch.float64, device="cpu")
    matrix[_upper(size)] = values.cpu().double()
    return matrix


def _upper(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool, device="cpu").triu()


def gram_of_means(means: Tensor, counts: Tensor) -> Tensor:
    """Compute the Gram matrix as if every image lay at its class's mean."""
    means, counts = means.cpu().double(), counts.cpu().double()
    return (means * counts[:, None]).T @ means


def _symmetric_matrix(values: Tensor) -> Tensor:
    upper = upper_matrix(values)
    return upper + upper.triu(1).T


def _root(matrix: Tensor, least: float) -> Tensor:
    values, axes = torch.linalg.eigh(matrix)
    return values.clamp(min=least).sqrt()[:, None] * axes.T


def scatter_root(gram: Tensor, means: Tensor, counts: Tensor, least: float = 0.0) -> Tensor:
    """Find F such that F^T F is the scatter within the classes, with every eigenvalue raised to at least `least`."""
    return _root(_symmetric_matrix(gram) - gram_of_means(means, counts), least)


def gram_from_root(root: Tensor, means: Tensor, counts: Tensor) -> Tensor:
    """Rebuild a Gram matrix's triangle. Whatever errors the root and the means have, some features would give it."""
    return triangle(root.T @ root + gram_of_means(means, counts)).float()


def triangular(root: Tensor) -> Tensor:
    """Return the triangle of an upper triangular R with R^T R = root^T root."""
    return triangle(torch.linalg.qr(root).R).float()


def triangular_roots(grams: Tensor) -> Tensor:
    """Replace each Gram matrix's triangle, along the last axis, with that of its triangular root."""
    return _each_triangle(grams, lambda gram: triangular(_root(_symmetric_matrix(gram), 0.0)))


def grams_from_roots(roots: Tensor) -> Tensor:
    """Undo `triangular_roots`."""
    return _each_triangle(roots, lambda root: triangle(upper_matrix(root).T @ upper_matrix(root)))


def _each_triangle(triangles: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    rows = triangles.reshape(-1, triangles.shape[-1]).cpu().clone()
    for index, row in enumerate(rows):
        rows[index] = change(row)
    return rows.view(triangles.shape).to(triangles.device)
