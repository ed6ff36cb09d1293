"""Intervals from two sources of chance: the seeds, and the draw of the test images. All figures are in percent."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from statistics import stdev
from typing import NamedTuple

from scipy.special import stdtrit

Z = 1.959964  # the normal distribution's 95% interval reaches this many standard errors to each side
MANY_DEGREES = 1e9  # Student's t is then the normal distribution


class Uncertainty(NamedTuple):
    error: float  # the standard error
    degrees: float  # of freedom

    @classmethod
    def of(cls, values: Sequence[float], sampling: float) -> "Uncertainty":
        """Of the mean of `values`, which has one for each seed."""
        return cls.from_spread(stdev(values) if len(values) > 1 else 0.0, len(values), sampling)

    @classmethod
    def from_spread(cls, spread: float, seeds: int, sampling: float) -> "Uncertainty":
        """All seeds are scored on the same test images, so more seeds do not shrink the `sampling` error."""
        of_seeds = spread / math.sqrt(seeds)
        if not sampling:
            return cls(of_seeds, seeds - 1)
        error = math.hypot(of_seeds, sampling)
        # Welch and Satterthwaite: the less of the error comes from the seeds, the less their small number matters.
        share = (of_seeds / error) ** 2
        return cls(error, min((seeds - 1) / share**2, MANY_DEGREES) if share else MANY_DEGREES)

    def half_width(self, level: float = 0.95) -> float:
        return float(stdtrit(self.degrees, (1 + level) / 2)) * self.error


@lru_cache(maxsize=2**14)  # each format of a table asks again, and `stdev` is slow because it is exact
def half_width_of_mean(values: tuple[float, ...], sampling: float) -> float:
    return Uncertainty.of(values, sampling).half_width()


def sampling_error(correct: float, total: float) -> float:
    """Of an accuracy. Z times this reaches the farther end of Wilson's interval, so 10 of 10 is not taken as sure."""
    share = correct / total
    centre = (correct + Z**2 / 2) / (total + Z**2)
    reach = Z * math.sqrt(total * share * (1 - share) + Z**2 / 4) / (total + Z**2)
    return 100 * (abs(share - centre) + reach) / Z


def paired_sampling_error(differences: Iterable[float], total: int) -> float:
    """Of the gap between two accuracies on the same images, from each image's difference, which lies in -1 to 1.

    It is that of McNemar's test. One image more in each method's favour keeps a few images from deciding it.
    """
    return 100 * math.sqrt(sum(difference**2 for difference in differences) + 2) / total
