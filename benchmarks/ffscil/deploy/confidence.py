"""How similar an image is to the known classes, and temperature scaling (Guo et al., ICML 2017). It needs no torch.

With m_c the mean of class c, and r_c the mean cosine between two of its images, the likeness of x is max_c x.m_c / r_c.
A new image of class c has x.m_c = r_c on average, whether m_c comes from one image or from many. So one threshold
serves every class, and a class that is taught later needs only its own mean.
"""

from statistics import NormalDist

import numpy as np

PRIOR_IMAGES = 2  # r_c leans towards the value of all classes, which counts as this many further images
LEAST_COSINE = 0.05  # a class of unrelated images must not resemble everything
NEAR_COPY = 0.2  # images are near copies within this share of the usual cosine distance in a class


def _pair_sums(means: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Give (n - 1) times the mean cosine between two of a class's n images, since n^2 |m|^2 = n + n (n - 1) r."""
    return np.where(counts > 1, counts * (means**2).sum(1) - 1, 0)


def common_cosine(means: np.ndarray, counts: np.ndarray) -> float:
    """Give the mean cosine between two images of a class, over all classes."""
    return float(_pair_sums(means, counts).sum() / (counts - 1).clip(0).sum())


def _weights(means: np.ndarray, counts: np.ndarray, common: float) -> np.ndarray:
    cosines = (_pair_sums(means, counts) + PRIOR_IMAGES * common) / ((counts - 1).clip(0) + PRIOR_IMAGES)
    return means / cosines.clip(LEAST_COSINE)[:, None]


def class_weights(means: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Give m_c / r_c for each class. Some class must have two images."""
    return _weights(means, counts, common_cosine(means, counts))


def pooled(
    means: np.ndarray, counts: np.ndarray, features: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add these images to the classes' means and counts."""
    sums = means * counts[:, None]
    np.add.at(sums, labels, features)
    counts = counts + np.bincount(labels, minlength=len(counts))
    return sums / counts.clip(1)[:, None], counts


def usual_distance(features: np.ndarray, labels: np.ndarray) -> float:
    """Give the upper quartile of the cosine distances within classes. Near copies may make up most of the rest."""
    classes = (features[labels == label] for label in np.unique(labels))
    distances = [one for own in classes for one in (1 - own @ own.T)[np.triu_indices(len(own), 1)]]
    return float(np.quantile(distances, 0.75)) if distances else 0.0


def near_copy_groups(features: np.ndarray, labels: np.ndarray, usual: float) -> np.ndarray:
    """Give each image the position of the first image of its class of which it is a near copy, or else its own.

    An image that is left out would still find its near copies in the mean, such as the other frames of a burst, and
    would look far more familiar than a new image does.
    """
    groups = np.arange(len(labels))
    for label in np.unique(labels):
        firsts: list[int] = []
        for position in np.flatnonzero(labels == label).tolist():
            distances = ((features[firsts] - features[position]) ** 2).sum(1) / 2  # 1 - cosine, and 0 for a copy
            if firsts and distances.min() <= NEAR_COPY * max(usual, 0):
                groups[position] = firsts[distances.argmin()]
            else:
                firsts.append(position)
    return groups


def left_out_likeness(means: np.ndarray, counts: np.ndarray, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Give the likeness of images that are in the means, each as if it were not. A class's only image gives none."""
    has_others = counts[labels] > 1
    features, labels = features[has_others], labels[has_others]
    sizes = counts[labels]
    others = (means[labels] * sizes[:, None] - features) / (sizes - 1)[:, None]
    own_weights = _weights(others, sizes - 1, common_cosine(means, counts))
    products = features @ class_weights(means, counts).T
    products[:, counts == 0] = -np.inf
    products[np.arange(len(labels)), labels] = (features * own_weights).sum(1)
    return products.max(1)


def lowest_share(values: np.ndarray, share: float) -> float:
    """Give the bound below which a further value falls with a chance of `share`.

    It falls below the k-th lowest of n values with a chance of k / (n + 1), which is Weibull's quantile. Where even the
    lowest value is too high for that, a normal curve through the values goes further.
    """
    bound = float(np.quantile(values, share, method="weibull"))
    if share * (len(values) + 1) >= 1 or len(values) < 2:
        return bound
    deviation = values.std(ddof=1) * (1 + 1 / len(values)) ** 0.5
    return min(bound, float(values.mean() + NormalDist().inv_cdf(share) * deviation))


TEMPERATURES = np.geomspace(1e-4, 1e3, 281)  # stored losses are for these, so they may never change
BINS = 10
TINY = 1e-12


def probabilities(scores: np.ndarray, temperature: float) -> np.ndarray:
    """Give the softmax of scores / temperature. An image for which every class has -inf gets zeros."""
    scores = np.asarray(scores, np.float64)
    best = scores.max(1, keepdims=True)
    weights = np.exp((scores - np.where(np.isfinite(best), best, 0)) / temperature)
    return weights / weights.sum(1, keepdims=True).clip(1)


def temperature_losses(scores: np.ndarray, labels: np.ndarray, doubt: float = 0) -> np.ndarray:
    """Sum, for each temperature, the log loss of the confidences as forecasts that the answers are right.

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
    """Give the expected calibration error: the mean gap between confidence and accuracy, in bins of equal width."""
    best, is_right = confidences.max(1), confidences.argmax(1) == labels
    bins = np.minimum((best * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, weights=best - is_right)).sum() / len(labels))
