"""Gram matrices and their roots, which stay valid when they are rounded or noisy. All is in fp64 on the CPU."""

import math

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


def split_roots(grams: Tensor, axes: int) -> tuple[Tensor, Tensor]:
    """Factor each triangle along the last axis as L^T L + R^T R. Return the Ls and the triangles of the Rs.

    L has a row for each of the `axes` largest eigenvalues, and R is upper triangular.
    """
    rows, size = grams.reshape(-1, grams.shape[-1]), math.isqrt(2 * grams.shape[-1])
    leading = torch.zeros(len(rows), min(axes, size), size, device="cpu")
    rest = torch.zeros(rows.shape, device="cpu")
    for index, gram in enumerate(rows):
        root = _root(_symmetric_matrix(gram), 0.0)
        leading[index] = root[-axes:]
        root[-axes:] = 0
        rest[index] = triangular(root)
    return leading, rest.view(grams.shape)


def joined_roots(leading: Tensor, rest: Tensor) -> Tensor:
    """Undo `split_roots`."""
    rows = rest.reshape(-1, rest.shape[-1])
    grams = torch.zeros(rows.shape, device="cpu")
    for index, row in enumerate(rows):
        root = torch.cat([leading[index].cpu().double(), upper_matrix(row)])
        grams[index] = triangle(root.T @ root)
    return grams.view(rest.shape)
