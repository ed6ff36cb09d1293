"""The search for an offset and a gain in each column, under which unlabelled records fall onto the known classes.

It is expectation maximisation from several starts: match the records to the classes, fit the columns, and repeat.
"""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import numpy as np
from scipy.cluster.hierarchy import fcluster, ward
from scipy.special import logsumexp
from scipy.stats import mode

from .bundle import LEAST_SPREAD, ClassSummaries

WANDER = 0.25  # in spreads: a class's mean moves this much between batches with no drift worth a warning
WIDENING = 0.4  # likewise for the logarithm of its spread
GAIN_LIMIT = 1e6
TAILS = 8  # degrees of freedom of the Student's t that stands for a class
STRANGERS = 0.05  # the prior share of records that belong to no known class
REACHES = (6.0, 3.0, 2.0, 1.5, 1.5, 1.5)  # of a class in each step. Wide at first, since a start is rough.
LEAST_RECORDS = 1.5  # of a class, for it to count; a record may be shared among classes
CLUSTERS = 30
STARTS = 3  # of those that clusters suggest
LONGEST = 1.25  # strength of a gradual drift, which may thereby grow from step to step


@dataclass(frozen=True)
class ColumnDrift:
    """At full strength, a standardised value x is measured as gain * x + offset."""

    offsets: np.ndarray
    gains: np.ndarray

    @staticmethod
    def none(columns: int) -> "ColumnDrift":
        return ColumnDrift(np.zeros(columns), np.ones(columns))

    @property
    def moved(self) -> np.ndarray:
        return (self.offsets != 0) | (self.gains != 1)

    def gains_at(self, strengths: np.ndarray) -> np.ndarray:
        return np.maximum(1 + strengths[..., None] * (self.gains - 1), 1 / GAIN_LIMIT)

    def scaled(self, strength: float) -> "ColumnDrift":
        return ColumnDrift(strength * self.offsets, self.gains_at(np.array(strength)))

    def displacements(self, points: np.ndarray) -> np.ndarray:
        return (self.gains - 1) * points + self.offsets

    def undone(self, points: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return (points - strengths[..., None] * self.offsets) / self.gains_at(strengths)


@dataclass(frozen=True)
class ClassEvidence:
    """What the site's records show of the classes that they hold. All but `labels` and `counts` are (class, column)."""

    known: ClassSummaries
    labels: np.ndarray
    counts: np.ndarray
    displacements: np.ndarray  # of the records' mean from the class's
    spreads: np.ndarray

    @property
    def noise(self) -> np.ndarray:
        """Give the variance of a displacement where nothing has drifted."""
        share = 1 / self.counts + 1 / self.known.counts[self.labels] + WANDER**2
        return np.square(self.known.spreads[self.labels]) * share[:, None]

    def misfits(self, drift: ColumnDrift) -> np.ndarray:
        """Give the squared error of this drift in each class and column, in units of chance."""
        errors = self.displacements - drift.displacements(self.known.means[self.labels])
        widening = np.log(self.spreads / self.known.spreads[self.labels] / drift.gains)
        # A site may run in fewer conditions, so narrow records speak against a large gain, but never for a small one.
        widening = np.maximum(widening, -np.log(np.maximum(drift.gains, 1)))
        tolerance = WIDENING**2 + 1 / self.counts[:, None]
        return np.square(errors / np.maximum(drift.gains, 0.5)) / self.noise + np.square(widening) / tolerance


def fit_columns(evidence: ClassEvidence, zero: np.ndarray, least_gains: np.ndarray) -> ColumnDrift:
    """Give each column its simplest explanation: none, an offset, a gain, or both. `zero` is the raw values' 0."""
    means, weights = evidence.known.means[evidence.labels], 1 / evidence.noise
    measured, columns = means + evidence.displacements, len(zero)

    def with_gains(gains: np.ndarray) -> ColumnDrift:
        return ColumnDrift(_robust_mean(measured - gains * means, weights / np.square(gains)), gains)

    def slopes(centre: np.ndarray, measured_centre: np.ndarray) -> np.ndarray:
        levers = np.where(means == centre, 1e-9, means - centre)
        slope = _robust_mean((measured - measured_centre) / levers, weights * np.square(levers))
        return np.where(slope > 0, slope, 1).clip(least_gains, GAIN_LIMIT)

    pure_gains = slopes(zero, zero)
    widening = np.exp(np.median(np.log(evidence.spreads / evidence.known.spreads[evidence.labels]), axis=0))
    widening = widening.clip(1, GAIN_LIMIT)
    # The more columns there are, the more of them look moved by chance.
    price = 4 + 2 * np.log(columns)
    priced = [
        (ColumnDrift.none(columns), 0),
        (with_gains(np.ones(columns)), price),
        (ColumnDrift((1 - pure_gains) * zero, pure_gains), price + 1),
        (ColumnDrift((1 - widening) * zero, widening), price + 1),
        (with_gains(slopes(np.average(means, 0, weights), np.average(measured, 0, weights))), price + 6),
        (with_gains(widening), price + 6),
    ]
    # The logarithm keeps one class, which a new one may have polluted, from outvoting the others.
    costs = [8 * np.log1p(evidence.misfits(drift) / 8).sum(0) + cost for drift, cost in priced]
    best = np.argmin(costs, axis=0)
    return ColumnDrift(
        np.choose(best, [drift.offsets for drift, _ in priced]), np.choose(best, [drift.gains for drift, _ in priced])
    )


def _robust_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average each column by inverse variances. Values far from the median count for less."""
    centre = np.median(values, axis=0)
    for _ in range(3):
        centre = np.average(values, 0, weights / (1 + weights * np.square(values - centre) / 8))
    return centre


class Extent(Enum):
    """Which records have drifted."""

    ALL = "all"
    SOME = "some"  # and the others not at all
    GRADUAL = "gradual"  # each by its own amount


RECORD_PRICES = {Extent.ALL: 0, Extent.SOME: 0.1, Extent.GRADUAL: 0.3}  # in log likelihood: the simpler is preferred


@dataclass(frozen=True)
class Match:
    """The records against the classes, under one drift."""

    drift: ColumnDrift
    extent: Extent
    shares: np.ndarray  # (record, class): how far it belongs there; all 0 for a stranger
    strengths: np.ndarray  # (record, class): of its drift, if it belongs there
    densities: np.ndarray  # (record,): the logarithm, under all classes together
    guesses: np.ndarray  # (record,): the likeliest class, also of a stranger


@dataclass(frozen=True)
class Search:
    known: ClassSummaries
    points: np.ndarray
    zero: np.ndarray  # where each column's raw value is 0

    def whole(self) -> Match:
        """Find the best drift of all the records alike."""
        unmoved = ColumnDrift.none(len(self.zero))
        starts = [unmoved, self._few_columns_start, *self._moment_starts, *self._cluster_starts]
        return self._best_from(starts, Extent.ALL)

    def candidates(self) -> list[Match]:
        """Find the best drift of each extent, with the best of them first."""
        whole = self.whole()
        # A drift that is fitted to all the records is about half of one that grows, or that only some have.
        doubled = whole.drift.scaled(2)
        some = self._best_from([doubled, self._few_columns_start, *self._cluster_starts], Extent.SOME)
        gradual = self._best_from([doubled, some.drift, self._moment_starts[0].scaled(2)], Extent.GRADUAL)
        return sorted([whole, some, gradual], key=self.merit, reverse=True)

    def merit(self, match: Match) -> float:
        """Give the log likelihood, less a price for what was fitted."""
        return float(
            match.densities.sum() - 2 * match.drift.moved.sum() - RECORD_PRICES[match.extent] * len(self.points)
        )

    def lead_over_one_class(self, match: Match) -> float:
        """Tell how much likelier a drifted record is under this match than if all formed a single new class."""
        drifted = (match.shares * match.strengths).sum(1) > 0.3
        if drifted.sum() < 2:
            return 0
        points = self.points[drifted]
        spreads = np.maximum(points.std(0), self.known.spreads.min(0))
        one = replace(self.known, spreads=spreads[None])
        densities = log_density(one.distances(points - points.mean(0), 0), len(spreads))
        return float(np.mean(match.densities[drifted] - densities + np.log(spreads).sum() + one.log_volume))

    def _best_from(self, starts: list[ColumnDrift], extent: Extent) -> Match:
        return max((self._refined(start, extent) for start in starts), key=self.merit)

    def _refined(self, drift: ColumnDrift, extent: Extent) -> Match:
        for reach in REACHES[:-1]:
            match = self.match(drift, extent, reach)
            if (evidence := self.evidence(match)) is None:
                break
            drift = fit_columns(evidence, self.zero, self._least_gains)
            if extent is Extent.GRADUAL:
                strengths = match.strengths[match.shares > 0.5]
                drift = drift.scaled(max(np.quantile(strengths, 0.95), 0.1) if len(strengths) else 1)
            if not drift.moved.any():
                break
        return self.match(drift, extent)

    def match(self, drift: ColumnDrift, extent: Extent, reach: float = REACHES[-1]) -> Match:
        known = self.known
        fits = [self._class_fit(drift, extent, label) for label in range(len(known.means))]
        strengths, distances, densities = (np.stack(part, 1) for part in zip(*fits, strict=True))
        densities -= known.log_volume + np.log(len(known.means))
        within = np.where(distances < reach * known.reach, densities, -np.inf)
        total = np.logaddexp(logsumexp(within, 1), self._stranger_densities)
        shares = np.exp(within - total[:, None])
        return Match(drift, extent, shares, strengths, total, densities.argmax(1))

    def _class_fit(self, drift: ColumnDrift, extent: Extent, label: int) -> tuple[np.ndarray, ...]:
        """Give each record's likeliest strength if it is of this class, with its distance and log density then."""
        known, mean = self.known, self.known.means[label]

        def fit(strengths: np.ndarray, doubt: float) -> np.ndarray:
            distances = known.distances(drift.undone(self.points, strengths) - mean, label)
            stretch = np.log(drift.gains_at(strengths)).sum(-1)
            densities = log_density(distances, len(mean)) - np.log(known.spreads[label]).sum() - stretch - doubt
            return np.stack(np.broadcast_arrays(strengths, distances, densities))

        if extent is Extent.ALL:
            return tuple(fit(np.ones(1), 0))
        if extent is Extent.SOME:
            still, moved = fit(np.zeros(1), np.log(2)), fit(np.ones(1), np.log(2))
            return tuple(np.where(moved[2] > still[2], moved, still))
        # The nearest point of the class's path, by projection. A long path spreads the class thinly.
        path = drift.displacements(mean)
        length = max(float(known.distances(path, label)), 1e-12)
        deviations = self.points - mean
        along = (known.distances(deviations + path, label) - known.distances(deviations - path, label)) / 4
        return tuple(fit((along / length).clip(0, LONGEST), np.log1p((length / (2 * np.pi)) ** 0.5)))

    @cached_property
    def _least_gains(self) -> np.ndarray:
        """A gain of nearly 0 would explain any column that is mostly one value, such as an alarm that is off."""
        return np.where(mode(self.points).count > len(self.points) / 3, 1, 1 / GAIN_LIMIT)

    @cached_property
    def _stranger_densities(self) -> np.ndarray:
        """Give each record's log density under one broad cloud over all the records."""
        spreads = np.maximum(self.points.std(0), self.known.spreads.mean(0))
        distances = np.square((self.points - self.points.mean(0)) / spreads).sum(1)
        return log_density(distances, len(spreads)) - np.log(spreads).sum() + np.log(STRANGERS)

    def evidence(self, match: Match) -> ClassEvidence | None:
        """Summarise the records that have drifted, as if the drift were at full strength."""
        weights = match.shares * match.strengths
        labels = np.flatnonzero(weights.sum(0) >= LEAST_RECORDS)
        if not len(labels):
            return None
        displacements, spreads = [], []
        for label in labels:
            mean, strengths = self.known.means[label], match.strengths[:, label]
            used = weights[:, label] if match.extent is Extent.SOME else match.shares[:, label]
            displacements.append(used @ (self.points - mean) / (used @ strengths))
            undone = match.drift.undone(self.points, strengths)
            variances = np.average(np.square(undone - np.average(undone, 0, used)), 0, used)
            # One record's worth of the class's own spread keeps a few equal values from looking like a small gain.
            variances += np.square(self.known.spreads[label]) / used.sum()
            spreads.append(np.sqrt(variances + LEAST_SPREAD**2) * match.drift.gains)
        counts = (weights * match.strengths).sum(0)[labels].clip(1)
        return ClassEvidence(self.known, labels, counts, np.stack(displacements), np.stack(spreads))

    @cached_property
    def _few_columns_start(self) -> ColumnDrift:
        """A Cauchy density for each column alone finds a record's class even if a few columns are far off."""
        costs = [
            (np.log1p(np.square((self.points - mean) / spread)) + np.log(spread)).sum(1)
            for mean, spread in zip(self.known.means, self.known.spreads, strict=True)
        ]
        guesses = np.argmin(costs, axis=0)
        labels, counts = np.unique(guesses, return_counts=True)
        members = [self.points[guesses == label] for label in labels]
        centres = np.stack([np.median(part, axis=0) for part in members])
        spreads = np.stack([part.std(0) for part in members]) + self.known.spreads[labels] / counts[:, None]
        evidence = ClassEvidence(self.known, labels, counts, centres - self.known.means[labels], spreads)
        return fit_columns(evidence, self.zero, self._least_gains)

    @cached_property
    def _moment_starts(self) -> list[ColumnDrift]:
        """Match the moments, which is right if the site has the federation's classes in the same proportions."""
        means, spreads = self.points.mean(0), self.points.std(0)
        varies = (spreads > 0) & (self.known.spreads.max(0) > 2 * LEAST_SPREAD)
        gains = np.where(varies, spreads, 1).clip(self._least_gains, GAIN_LIMIT)
        return [ColumnDrift(means, np.ones(len(means))), ColumnDrift(means, gains)]

    @cached_property
    def _cluster_starts(self) -> list[ColumnDrift]:
        """Each cluster may be any class. The drifts that would follow are ranked by how they place the others."""
        known = self.known
        scale = np.maximum(np.median(known.spreads, axis=0), self.points.std(0) / 10)
        clusters = fcluster(
            ward(self.points / scale), min(CLUSTERS, 3 * len(known.means), len(self.points) // 4 + 1), "maxclust"
        )
        names, sizes = np.unique(clusters, return_counts=True)
        centres = np.stack([self.points[clusters == name].mean(0) for name in names])

        def costs(drift: ColumnDrift) -> np.ndarray:
            """Give the cost of each cluster (a row) as each class (a column)."""
            errors = (drift.undone(centres, np.ones(1))[:, None] - known.means) / known.spreads
            return np.log(0.5 + np.square(errors).mean(2)) + 0.5 * np.log(drift.gains * known.spreads).mean(1)

        unmoved = costs(ColumnDrift.none(len(scale)))
        drifts = []
        for centre, nearest in zip(centres, unmoved.argsort(1)[:, :10], strict=True):
            for mean, spread in zip(known.means[nearest], known.spreads[nearest], strict=True):
                drifts.append(ColumnDrift(centre - mean, np.ones(len(mean))))
                # A ratio says little where the class's raw values are near 0.
                has_ratio = (np.abs(mean - self.zero) > 2 * spread) & ((centre - self.zero) * (mean - self.zero) > 0)
                gains = np.divide(centre - self.zero, mean - self.zero, out=np.ones(len(mean)), where=has_ratio)
                gains = gains.clip(self._least_gains, GAIN_LIMIT)
                drifts.append(ColumnDrift(centre - gains * mean, gains))
        drifts.sort(key=lambda drift: np.sqrt(sizes) @ np.minimum(costs(drift).min(1), unmoved.min(1)))
        return drifts[:STARTS]


def log_density(distances: np.ndarray, columns: int) -> np.ndarray:
    """Give the log density of Student's t with unit scale, up to a constant."""
    return -(TAILS + columns) / 2 * np.log1p(distances / TAILS)
