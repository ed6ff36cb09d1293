"""How similar an image is to the known classes, and temperature scaling (Guo et al., ICML 2017). It needs no torch.

With m_c the mean of class c, and r_c the mean cosine between two of its images, the likeness of x is max_c x.m_c / r_c.
A new image of class c has x.m_c = r_c on average, whether m_c comes from one image or from many. So one threshold
serves every class, and a class that is taught later needs only its own mean.
"""

from statistics import NormalDist

import numpy as np

PRIOR_IMAGES = 2  # r_c leans towards the value of all classes, which counts as this many further images
LEAST_COSINE = 0.05  # a class of unrelated images must not resemble everything


def _pair_sums(means: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(n - 1) times the mean cosine between two of a class's n images, since n^2 |m|^2 = n + n (n - 1) r."""
    return np.where(counts > 1, counts * (means**2).sum(1) - 1, 0)


def _common_cosine(means: np.ndarray, counts: np.ndarray) -> float:
    return float(_pair_sums(means, counts).sum() / (counts - 1).clip(0).sum())


def _weights(means: np.ndarray, counts: np.ndarray, common: float) -> np.ndarray:
    cosines = (_pair_sums(means, counts) + PRIOR_IMAGES * common) / ((counts - 1).clip(0) + PRIOR_IMAGES)
    return means / cosines.clip(LEAST_COSINE)[:, None]


def class_weights(means: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """m_c / r_c. Some class must have two images."""
    return _weights(means, counts, _common_cosine(means, counts))


def pooled(
    means: np.ndarray, counts: np.ndarray, features: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The means and counts with these images added."""
    sums = means * counts[:, None]
    np.add.at(sums, labels, features)
    counts = counts + np.bincount(labels, minlength=len(counts))
    return sums / counts.clip(1)[:, None], counts


def left_out_likeness(means: np.ndarray, counts: np.ndarray, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Of images that are in the means, each as if it were not. A class's only image gives no value."""
    has_others = counts[labels] > 1
    features, labels = features[has_others], labels[has_others]
    sizes = counts[labels]
    others = (means[labels] * sizes[:, None] - features) / (sizes - 1)[:, None]
    own_weights = _weights(others, sizes - 1, _common_cosine(means, counts))
    products = features @ class_weights(means, counts).T
    products[:, counts == 0] = -np.inf
    products[np.arange(len(labels)), labels] = (features * own_weights).sum(1)
    return products.max(1)


def lowest_share(values: np.ndarray, share: float) -> float:
    """The bound below which a further value falls with a chance of `share`.

    It falls below the k-th lowest of n values with a chance of k / (n + 1), which is Weibull's quantile. Where even the
    lowest value is too high for that, a normal curve through the values goes further.
    """
    bound = float(np.quantile(values, share, method="weibull"))
    if share * (len(values) + 1) >= 1 or len(values) < 2:
        return bound
    spread = values.std(ddof=1) * (1 + 1 / len(values)) ** 0.5
    return min(bound, float(values.mean() + NormalDist().inv_cdf(share) * spread))


TEMPERATURES = np.geomspace(1e-4, 1e3, 281)  # stored losses are for these, so they may never change
BINS = 10
TINY = 1e-12


def probabilities(scores: np.ndarray, temperature: float) -> np.ndarray:
    """The softmax of scores / temperature. An image for which every class has -inf gets zeros."""
    scores = np.asarray(scores, np.float64)
    best = scores.max(1, keepdims=True)
    weights = np.exp((scores - np.where(np.isfinite(best), best, 0)) / temperature)
    return weights / weights.sum(1, keepdims=True).clip(1)


def temperature_losses(scores: np.ndarray, labels: np.ndarray, doubt: float = 0) -> np.ndarray:
    """For each temperature, the summed log loss of the confidences as forecasts that the answers are right.

    The losses of later images can be added to these. `doubt` wrong answers are spread over the right ones, so that a
    few images that are all right do not make every confidence 1.
    """
    is_right = scores.argmax(1) == labels
    targets = np.where(is_right, 1 - doubt / (is_right.sum() + 2), 0)
    losses = []
    for temperature in TEMPERATURES:
        confidences = probabilities(scores, temperature).max(1).clip(TINY, 1 - TINY)
        losses.append(-(targets * np.log(confidences) + (1 - targets) * np.log1p(-confidences)).sum())
    return np.array(losses)


def calibration_error(confidences: np.ndarray, labels: np.ndarray) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy, in bins of equal width."""
    best, is_right = confidences.max(1), confidences.argmax(1) == labels
    bins = np.minimum((best * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, weights=best - is_right)).sum() / len(labels))
